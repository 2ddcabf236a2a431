from xml.etree import ElementTree

SUITE = """
import numpy as np

def test_port(parity):
    parity.compare("same", np.ones(2), np.ones(2), atol=1e-3)
    parity.compare('<a href="x">\\0\\n]]>', {"y": np.ones((2, 3))}, {"y": np.ones((3, 2))})
"""


def test_each_check_gives_properties_and_its_name_stays_text(run, pytester):
    run(SUITE, "--junitxml=out.xml").assert_outcomes(failed=1)
    found = ElementTree.parse(pytester.path / "out.xml").iterfind(".//testcase/properties/property")
    properties = {each.get("name"): each.get("value") for each in found}
    assert properties.pop("parity.2.cause").startswith("layout")
    assert properties == {
        "parity.1.name": "same",
        "parity.1.ok": "true",
        "parity.1.max_diff": "0",
        "parity.1.allowed": "atol 1e-03 (given)",
        "parity.2.name": '<a href="x">\\x00\\n]]>',
        "parity.2.ok": "false",
        "parity.2.candidate": "y",
        "parity.2.reference": "y",
    }
