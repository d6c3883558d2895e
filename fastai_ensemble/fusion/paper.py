"""Weighted boxes fusion as Solovyev, Wang and Gabruseva give it, with the confidences of ensemble-boxes."""

import numpy as np
from numba import int64

from ..native import kernel
from .index import BEFORE, Index, build, found, near, place, remove
from .options import AVG, BOX_AND_MODEL_AVG, MAX, RESCALED_MAX
from .ranking import GROUP_START, JOINED
from .table import RANK, SCORE, SOURCE, TINY, WEIGHT, X1, Z2, iou


@kernel
def paper_fusion(
    rows: np.ndarray,
    links: np.ndarray,
    groups: np.ndarray,
    n_groups: int,
    index: Index,
    weights: np.ndarray,
    next_member: np.ndarray,
    last_cluster: np.ndarray,
    iou_thr: float,
    conf_type: int,
    allows_overflow: bool,
) -> None:
    """Fuse each group. The largest weight is 1. `next_member` is room for each row, `last_cluster` for each source."""
    n_sources = total_weight = 0.0
    for source in range(len(weights)):
        n_sources, total_weight, last_cluster[source] = (
            n_sources + (weights[source] > 0),
            total_weight + weights[source],
            -1,
        )
    for group in range(n_groups):
        start, stop = groups[GROUP_START, group], groups[GROUP_START, group + 1]
        n_indexed = build(index, rows, links[JOINED], start, stop)
        for row in range(start, stop):
            cluster, best = row, iou_thr
            for hit in range(near(index, rows, row, iou_thr, n_indexed, BEFORE)):
                other = found(index, hit)
                overlap = iou(rows, row, other)
                if overlap > best or (overlap == best and other < cluster < row):
                    cluster, best = other, overlap
            share = TINY - rows[row, RANK]
            if cluster == row:
                rows[row, SCORE], next_member[row] = share, -1  # `SCORE` holds the members' sum until the end.
                continue
            links[JOINED, row], next_member[row], next_member[cluster] = cluster, next_member[cluster], row
            rows[cluster, SCORE] += share
            for column in range(X1, Z2 + 1):
                rows[cluster, column] += (rows[row, column] - rows[cluster, column]) * share / rows[cluster, SCORE]
            remove(index, row)
            place(index, rows, cluster)

        for cluster in range(start, stop):
            if links[JOINED, cluster] != cluster:
                continue
            n_members = total = member_weight = present_weight = 0.0
            member = cluster
            while member >= 0:
                source, weight = int64(rows[member, SOURCE]), rows[member, WEIGHT]
                n_members, total, member_weight = n_members + 1, total - rows[member, RANK], member_weight + weight
                present_weight += weight * (last_cluster[source] != cluster)
                last_cluster[source], member = cluster, next_member[member]
            votes = n_members if allows_overflow or n_members < n_sources else n_sources
            if conf_type == AVG:
                score = total / n_members * votes / total_weight
            elif conf_type == MAX:
                score = -rows[cluster, RANK]
            elif conf_type == RESCALED_MAX:
                score = -rows[cluster, RANK] * votes / n_sources
            elif conf_type == BOX_AND_MODEL_AVG:
                score = total / member_weight * present_weight / total_weight
            else:
                score = total / (total_weight - present_weight + member_weight)
            rows[cluster, SCORE] = score if allows_overflow or score < 1 else 1.0
