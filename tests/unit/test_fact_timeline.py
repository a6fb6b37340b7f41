"""The pure rule that derives facts from claims."""

from datetime import UTC, datetime, timedelta
from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from perdure.domain.facts import FactClaim, timeline

TOOLS = ["fact_assert", "fact_retract", "fact_search"]
START = datetime(2020, 1, 1, tzinfo=UTC)


def claims(unique_days):
    drawn = st.tuples(
        st.integers(0, 12), st.sampled_from(["tea", " TEA", "coffee", "milk"]), st.sampled_from([False, False, True])
    )
    return st.lists(drawn, max_size=10, unique_by=(lambda each: each[0]) if unique_days else None).map(
        lambda found: [
            FactClaim(subject="s", predicate="p", object=o, valid_from=START + timedelta(d), retracts=r)
            for d, o, r in found
        ]
    )


def spans(arrivals, many):
    facts = [spell.fact(arrivals) for spell in timeline(arrivals, many=many)]
    return [(fact.object.strip().lower(), fact.valid_from, fact.valid_to) for fact in facts]


@given(claims(unique_days=True), st.booleans(), st.randoms())
def test_the_order_of_arrival_does_not_matter(arrivals, many, random):
    assert spans(random.sample(arrivals, len(arrivals)), many) == spans(arrivals, many)


@given(claims(unique_days=False), st.booleans())
def test_values_never_overlap_and_the_latest_claim_holds(arrivals, many):
    never = START + timedelta(99)
    for (one, *a), (other, *b) in combinations(spans(arrivals, many), 2):
        assert (many and one != other) or min(a[1] or never, b[1] or never) <= max(a[0], b[0])
    for last in sorted(arrivals, key=lambda claim: claim.valid_from)[-1:]:
        assert (
            any((value, end) == (last.object.strip().lower(), None) for value, _, end in spans(arrivals, many))
            != last.retracts
        )
