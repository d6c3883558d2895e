"""Weighted boxes fusion as Solovyev, Wang and Gabruseva give it, with the confidences of ensemble-boxes."""

import numpy as np
from numba import int64

from .._native.compiling import kernel
from .index import BEFORE, Index, begin_group, build, found, near, place, remove
from .options import AVG, BOX_AND_MODEL_AVG, MAX, RESCALED_MAX
from .ranking import JOINED
from .table import RANK, SCORE, SCORE_SUM, SOURCE, SOURCE_WEIGHT, TINY, X1, Z2, iou


@kernel
def paper_fusion(
    rows: np.ndarray,
    links: np.ndarray,
    votes: np.ndarray,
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
    """Fuse each group. The largest weight is 1. The buffer `next_member` is by row, `last_cluster` by source."""
    n_sources = total_weight = 0.0
    for source in range(len(weights)):
        n_sources += weights[source] > 0
        total_weight += weights[source]
        last_cluster[source] = -1
    for group in range(n_groups):
        start, stop = begin_group(index, groups, group)
        n_indexed = build(index, rows, links[JOINED], start, stop)
        for row in range(start, stop):
            cluster, best = row, iou_thr
            for hit in range(near(index, rows, row, iou_thr, n_indexed, BEFORE)):
                other = found(index, hit)
                overlap = iou(rows, row, other)
                if overlap > best or (overlap == best and other < cluster < row):
                    cluster, best = other, overlap
            pull = TINY - rows[row, RANK]
            if cluster == row:
                rows[row, SCORE_SUM], next_member[row] = pull, -1
                continue
            links[JOINED, row], next_member[row], next_member[cluster] = cluster, next_member[cluster], row
            rows[cluster, SCORE_SUM] += pull
            for column in range(X1, Z2 + 1):
                rows[cluster, column] += (rows[row, column] - rows[cluster, column]) * pull / rows[cluster, SCORE_SUM]
            remove(index, row)
            place(index, rows, cluster)

        for cluster in range(start, stop):
            if links[JOINED, cluster] != cluster:
                continue
            n_members = total = member_weight = present_weight = 0.0
            member = cluster
            while member >= 0:
                source, weight = int64(rows[member, SOURCE]), rows[member, SOURCE_WEIGHT]
                n_members, total, member_weight = n_members + 1, total - rows[member, RANK], member_weight + weight
                present_weight += weight * (last_cluster[source] != cluster)
                votes[member, JOINED] = (TINY - rows[member, RANK]) / rows[cluster, SCORE_SUM]
                last_cluster[source], member = cluster, next_member[member]
            n_votes = n_members if allows_overflow or n_members < n_sources else n_sources
            if conf_type == AVG:
                score = total / n_members * n_votes / total_weight
            elif conf_type == MAX:
                score = -rows[cluster, RANK]
            elif conf_type == RESCALED_MAX:
                score = -rows[cluster, RANK] * n_votes / n_sources
            elif conf_type == BOX_AND_MODEL_AVG:
                score = total / member_weight * present_weight / total_weight
            else:
                score = total / (total_weight - present_weight + member_weight)
            rows[cluster, SCORE] = score if allows_overflow or score < 1 else 1.0
