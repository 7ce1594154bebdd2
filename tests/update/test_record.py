"""A worker's record of what it holds: every state and event, with no socket."""

from contextlib import nullcontext
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkpoint_engine.errors import UsageError
from checkpoint_engine.update.record import Change, Content, Event, Record, State

WRITER, RIVAL = object(), object()
CHANGE = Change(version="new")

PATHS = {
    State.FREE: "",
    State.CLAIMED: "claim",
    State.WRITING: "claim write",
    State.LOADED: "claim write finish",
    State.TORN: "claim write release",
}
# What each event makes of each state. A dash is a refusal.
EXPECTED = """
             claim    write    finish  commit   release
    free     claimed  -        -       -        free
    claimed  -        writing  -       claimed  free
    writing  -        writing  loaded  -        torn
    loaded   -        writing  -       claimed  torn
    torn     writing  -        -       -        torn
"""


def happen(record, event, writer=WRITER):
    if event is Event.CLAIM:
        record.claim(writer)
    elif event is Event.COMMIT:
        record.commit(writer, CHANGE, "label")
    elif event is Event.RELEASE:
        record.release(writer)
    else:
        record.apply(writer, event)


def record_in(state):
    record = Record()
    for event in PATHS[state].split():
        happen(record, Event(event))
    assert record.state is state
    return record


def all_of(record):
    return record.state, record.writer, record.holding


@pytest.mark.parametrize(("state", "event"), list(product(State, Event)))
def test_each_transition(state, event):
    events, *rows = (line.split() for line in EXPECTED.strip().splitlines())
    expected = next(row[1 + events.index(event.value)] for row in rows if row[0] == state.value)
    before = all_of(record := record_in(state))
    if expected == "-":
        with pytest.raises(UsageError):
            happen(record, event)
        assert all_of(record) == before
        return
    happen(record, event)
    assert record.state.value == expected
    assert record.holding.is_whole == (expected in ("free", "claimed"))
    assert (record.content, record.label) == (
        (Content(base="new"), "label") if event is Event.COMMIT else (Content(), None)
    )


@pytest.mark.parametrize(("state", "event"), list(product([State.CLAIMED, State.WRITING, State.LOADED], Event)))
def test_only_the_writer_changes_anything(state, event):
    before = all_of(record := record_in(state))
    if event is Event.RELEASE:
        happen(record, event, RIVAL)
    else:
        with pytest.raises(UsageError, match=r"another trainer|has been replaced"):
            happen(record, event, RIVAL)
    assert all_of(record) == before


@pytest.mark.parametrize("state", State)
def test_a_reload_by_the_engine_ends_the_update_and_matches_no_version(state):
    own, foreign, other = record_in(state), record_in(state), record_in(state)
    own.replace(from_own_files=True)
    for record in foreign, other:
        record.replace(from_own_files=False)
    assert own.content == Content() != foreign.content != other.content
    for record in own, foreign:
        assert (record.holding.is_whole, record.label) == (True, None)
        with pytest.raises(UsageError, match="has been replaced"):
            record.apply(WRITER, Event.WRITE)


def test_a_rollback_keeps_the_content_and_the_label():
    record = record_in(State.LOADED)
    record.commit(WRITER, CHANGE, "1")
    before = record.holding
    for event in Event.WRITE, Event.FINISH:
        record.apply(WRITER, event)
    record.commit(WRITER, None, None)
    assert record.holding == before


@pytest.mark.parametrize("another_commits", [False, True])
def test_a_rank_that_fell_silent_is_fenced_once_another_has_committed(another_commits):
    record = Record()
    record.claim(WRITER, "frozen")
    record.note_silence(WRITER)
    record.release(WRITER)
    record.claim(RIVAL, "other")
    if another_commits:
        record.commit(RIVAL, CHANGE, "1")
    record.release(RIVAL)
    with pytest.raises(UsageError, match="froze during an update") if another_commits else nullcontext():
        record.claim(WRITER, "frozen")
    assert record.writer is (None if another_commits else WRITER)


histories = st.lists(st.tuples(st.sampled_from("12"), st.sampled_from(["", "a", "b", "ab"])), max_size=4)


@given(histories, histories)
def test_equal_contents_are_equal_weights(first, second):
    def after(history):
        content, weights = Content(), dict.fromkeys("abc", "file")
        for version, selection in history:
            content = content.after(Change(version=version, selection=selection))
            weights |= dict.fromkeys(selection or "abc", version)
        return content, weights

    (content, weights), (other_content, other_weights) = after(first), after(second)
    assert content != other_content or weights == other_weights
    assert after([*first, ("3", "")]) == after([*second, ("3", "")])
    assert after([*first, ("1", "a"), ("3", "a")]) == after([*first, ("3", "a")])
