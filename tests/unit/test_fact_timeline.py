"""The pure rule that derives facts from claims."""

from datetime import UTC, datetime, timedelta
from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from perdure.domain.memory.facts import Declared, FactClaim, timeline

START = datetime(2020, 1, 1, tzinfo=UTC)


def claims(unique_days, replaces=(False, True, None)):
    drawn = st.tuples(
        st.integers(0, 12),
        st.sampled_from(["tea", " TEA", "coffee", "milk"]),
        st.sampled_from([False, False, True]),
        st.sampled_from(replaces),
    )
    return st.lists(drawn, max_size=10, unique_by=(lambda each: each[0]) if unique_days else None).map(
        lambda found: [
            FactClaim(subject="s", predicate="p", object=o, valid_from=START + timedelta(d), retracts=r, replaces=x)
            for d, o, r, x in found
        ]
    )


def spans(arrivals, declared):
    facts = [spell.fact(arrivals) for spell in timeline(arrivals, declared)]
    return [(fact.object.strip().lower(), fact.valid_from, fact.valid_to) for fact in facts]


@given(claims(unique_days=True), st.sampled_from(Declared), st.randoms())
def test_the_order_of_arrival_does_not_matter(arrivals, declared, random):
    assert spans(random.sample(arrivals, len(arrivals)), declared) == spans(arrivals, declared)


@given(claims(unique_days=False), st.sampled_from(Declared))
def test_values_overlap_only_where_they_may_and_the_latest_claim_holds(arrivals, declared):
    never, found = START + timedelta(99), spans(arrivals, declared)
    single = declared is Declared.ONE or all(claim.replaces for claim in arrivals)
    for (one, *a), (other, *b) in combinations(found, 2):
        assert (not single and one != other) or min(a[1] or never, b[1] or never) <= max(a[0], b[0])
    for last in sorted(arrivals, key=lambda claim: claim.valid_from)[-1:]:
        assert any((value, end) == (last.object.strip().lower(), None) for value, _, end in found) != last.retracts


@given(claims(unique_days=False, replaces=[None]))
def test_old_claims_keep_the_timelines_that_they_made(arrivals):
    assert spans(arrivals, Declared.NOTHING) == spans(arrivals, Declared.ONE)
    assert spans(arrivals, Declared.MANY) == spans([each.but(replaces=False) for each in arrivals], Declared.NOTHING)


@given(claims(unique_days=False, replaces=[None, False]), st.integers(0, 12))
def test_a_new_value_closes_nothing_and_is_closed_by_nothing_unasked(arrivals, day):
    new = FactClaim(subject="s", predicate="p", object="water", valid_from=START + timedelta(day), replaces=False)
    expected = {*spans(arrivals, Declared.NOTHING), ("water", new.valid_from, None)}
    assert set(spans([*arrivals, new], Declared.NOTHING)) == expected
