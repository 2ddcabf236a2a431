"""A small random EGNN on clouds of points: egnn-pytorch's dense network against its sparse one.

The reference takes padded rows of points with a table of features for every pair, and each layer
picks a point's nearest neighbours. The port, on PyTorch Geometric, takes all the points in one list
with side inputs of edges and of each point's cloud, and scatters its messages. Coordinates and
features travel in one tensor.
"""

import numpy as np
import torch

from benchmarks.independent.calls import as_torch
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, normal, randomise, renamed, tokens

KINDS, WIDTH, MESSAGE, BOND, FREQUENCIES, LAYERS = 12, 16, 10, 2, 2, 3
SIZES, NEIGHBOURS = (9, 6, 7), 4
NAMES = {r"^token_emb": "emb_layers.0", r"^layers\.(\d+)\.1": r"mpnn_layers.\1"}


def ref_call(model, kinds, points, bonds, real):
    kinds, points, bonds, real = (as_torch(value, model) for value in (kinds, points, bonds, real))
    features, moved = model(kinds, points, edges=bonds, mask=real)
    return torch.cat([moved, features], dim=-1)


def nearest_edges(points, cloud, loops):
    """Senders and receivers. A point is its own nearest neighbour, unless `loops` is false."""
    distances = (points[:, None] - points).square().sum(-1)
    distances = distances.masked_fill(cloud[:, None] != cloud, torch.inf)
    skipped = 0 if loops else 1
    senders = distances.topk(NEIGHBOURS + skipped, largest=False).indices[:, skipped:]
    receivers = torch.arange(len(points)).repeat_interleave(NEIGHBOURS)
    return torch.stack([senders.flatten(), receivers])


def cand_call(model, kinds, points, bonds, real, loops=True, rebuild=True):
    kinds, points, bonds, real = (as_torch(value, model) for value in (kinds, points, bonds, real))
    cloud, slot = real.nonzero(as_tuple=True)
    start = torch.cat([points[real], kinds[real][:, None].to(points.dtype)], dim=-1)

    def graph(nodes):
        edges = nearest_edges((nodes if rebuild else start)[:, :3], cloud, loops)
        sender, receiver = edges
        return edges, bonds[cloud[receiver], slot[receiver], slot[sender]], None

    edges, features, _ = graph(start)
    nodes = model(start, edges, cloud, features, recalc_edge=graph)
    padded = nodes.new_zeros(*real.shape, nodes.shape[-1])
    padded[real] = nodes
    return padded


def cand_call_by_cloud(model, *inputs):
    rows = [cand_call(model, *(value[None] for value in cloud)) for cloud in zip(*inputs)]
    return torch.cat(rows)


def cand_call_without_loops(model, *inputs):
    return cand_call(model, *inputs, loops=False)


def cand_call_on_the_first_graph(model, *inputs):
    return cand_call(model, *inputs, rebuild=False)


def package():
    return library("egnn_pytorch", without="xxhash")


def make_reference():
    model = package().EGNN_Network(
        depth=LAYERS,
        dim=WIDTH,
        num_tokens=KINDS,
        edge_dim=BOND,
        m_dim=MESSAGE,
        fourier_features=FREQUENCIES,
        num_nearest_neighbors=NEIGHBOURS,
        norm_coors=True,
    )
    randomise(model)
    with torch.no_grad():
        model.token_emb.weight *= WIDTH**0.5
        for _, layer in model.layers:
            layer.coors_norm.scale += 1
    return model


def make_candidate(norm_mode="node", norm_coors=True):
    model = package().EGNN_Sparse_Network(
        LAYERS,
        feats_dim=1,  # the column of kinds, which the embedding replaces
        embedding_nums=[KINDS],
        embedding_dims=[WIDTH],
        edge_attr_dim=BOND,
        m_dim=MESSAGE,
        fourier_features=FREQUENCIES,
        norm_coors=norm_coors,
        recalc=1,
    )
    for layer in model.mpnn_layers:
        layer.node_norm.mode = norm_mode
    return model


def converted(reference, reorder, negate):
    """The port joins the bond before the distance, and subtracts the points the other way."""
    state = renamed(reference.state_dict(), NAMES)
    if reorder:
        for key in each(LAYERS, "mpnn_layers.{}.edge_mlp.0.weight"):
            ends, distance, bond = state[key].split([2 * WIDTH, 2 * FREQUENCIES + 1, BOND], dim=1)
            state[key] = torch.cat([ends, bond, distance], dim=1)
    if negate:
        for end in ("weight", "bias"):
            for key in each(LAYERS, f"mpnn_layers.{{}}.coors_mlp.3.{end}"):
                state[key] = -state[key]
    return state


def build(call=cand_call, reorder=True, negate=True, **changes):
    reference, candidate = make_reference(), make_candidate(**changes)
    state = converted(reference, reorder, negate)
    loaded(candidate, {key: state[key] for key in candidate.state_dict()})
    real = np.arange(max(SIZES)) < np.array(SIZES)[:, None]
    kinds = tokens(*real.shape, KINDS) * real
    points = normal(*real.shape, 3) * real[..., None]
    bonds = normal(*real.shape, max(SIZES), BOND, seed=2)
    return Case(reference, candidate, (kinds, points, bonds, real), ref_call, call, real)


def in_layers(*ends, first=0):
    return [f"mpnn_layers.{index}{end}" for index in range(first, LAYERS) for end in ends]


def clean_port():
    return build()


def clean_a_cloud_at_a_time():
    return build(cand_call_by_cloud)


def bond_columns_not_moved():
    """The first weight for the messages is copied as it is, though its inputs are in a new order.

    The order of the join is as fair an account as the order of the columns.
    """
    places = in_layers("", ".edge_mlp", ".edge_mlp.0")
    return build(reorder=False).expect(places, ["weight-permuted", "layout"])


def step_not_negated():
    """The last layer for the coordinates is copied as it is, so the points move the other way.

    Its result then equals the reference's, and the sides part in the product that follows.
    """
    places = in_layers("", ".coors_mlp.3", ".coors_norm", ".aggr_module")
    return build(negate=False).expect(places, ["wrong-op", "scale", "weight-differs"])


def norm_over_the_whole_cloud():
    """The default of PyTorch Geometric's layer norm. The reference's takes a point at a time."""
    return build(norm_mode="graph").expect(in_layers(".node_norm"), ["layout"])


def directions_not_normalised():
    """`norm_coors` is left at its default."""
    places = in_layers("", ".coors_norm", ".aggr_module")
    return build(norm_coors=False).expect(places, ["missing-op"])


def no_edge_from_a_point_to_itself():
    """Unlisted: the neighbours are other points, as is usual. The reference counts the point."""
    places = ["", *in_layers("", ".edge_mlp", ".edge_mlp.0")]
    return build(cand_call_without_loops).expect(places, ["unknown", "inputs", "mask", "shift"])


def neighbours_not_found_again():
    """Unlisted: every layer has the first one's edges, though the points have moved."""
    places = ["", *in_layers("", ".edge_mlp", ".edge_mlp.0", first=1)]
    causes = ["unknown", "missing-op", "inputs", "mask"]
    return build(cand_call_on_the_first_graph).expect(places, causes)


BUILDERS = [
    clean_port,
    clean_a_cloud_at_a_time,
    bond_columns_not_moved,
    step_not_negated,
    norm_over_the_whole_cloud,
    directions_not_normalised,
    no_edge_from_a_point_to_itself,
    neighbours_not_found_again,
]
