"""Defines evidence, the absolute relevance of a chunk to a query. A rank cannot show that even the top hit is poor.

Evidence is the chunk's vector similarity to the query plus its coverage of the query's terms, each from 0 to 1.
"""

WEAK_EVIDENCE = 0.3  # A paraphrased query for a fact often scores no higher than this.
MODERATE_EVIDENCE = 0.5  # The top hit for a query on an unrelated topic scores about this.
STRONG_EVIDENCE = 0.7
CONCLUSIVE_EVIDENCE = 1.0


def compute_evidence(term_coverage: float, matched_weight: float, similarity: float | None) -> float:
    """Return the evidence of a chunk. If `similarity` is None, estimate it from the keyword match.

    `matched_weight` is the total weight of the matched terms, where one rare word weighs 1.
    """
    if similarity is None:
        similarity = term_coverage + min(matched_weight, 1) / 4
    return term_coverage + similarity
