"""What a check may find or fail to judge, and the one policy that makes a verdict of it."""
