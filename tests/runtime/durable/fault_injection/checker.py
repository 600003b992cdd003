"""Checks a history of calls on append-only lists against the lists' final contents.

Every entry is unique, so a final list fixes the only possible order of its key's calls. The history is
linearizable if each result agrees with that order, and no call precedes one that had ended before it began.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field


@dataclass
class RecordedCall:
    call_id: str
    kind: str
    start: float
    end: float = math.inf  # stays so if the outcome is unknown
    has_failed: bool = False  # and certainly had no effect
    results: list = field(default_factory=list)  # an idempotent call is repeated


def group_calls_by_key(records):
    calls, calls_by_key = {}, defaultdict(list)
    for record in records:
        if record["event"] == "start":
            calls[record["call_id"]] = RecordedCall(record["call_id"], record["kind"], record["time"])
            calls_by_key[record["key"]].append(calls[record["call_id"]])
        elif record["event"] == "returned":
            call = calls[record["call_id"]]
            call.end = min(call.end, record["time"])
            call.results.append(record["result"])
        elif record["event"] == "failed":
            # An earlier attempt of an idempotent call may have committed.
            calls[record["call_id"]].has_failed = calls[record["call_id"]].kind != "idempotent"
    return calls_by_key


def find_key_violations(calls, state):
    yield from (f"{entry} was applied twice" for entry, count in Counter(state.entries).items() if count > 1)
    yield from (f"{entry} was never sent" for entry in set(state.entries) - {call.call_id for call in calls})
    lengths = {entry: index + 1 for index, entry in enumerate(state.entries)}
    fired_alarms = set(state.fired_alarms)
    ranked_calls = []
    for call in calls:
        length = lengths.get(call.call_id)
        if call.kind == "read":
            for read_length, last_entry in call.results:
                if lengths.get(last_entry, 0) != read_length:
                    yield f"{call.call_id} read {last_entry} at length {read_length}, which is not in the final list"
                ranked_calls.append((2 * read_length + 1, call))
        elif length is None:
            if call.results:
                yield f"{call.call_id} was acknowledged and is lost"
        elif call.has_failed or call.kind == "raise":
            yield f"{call.call_id} failed but was applied"
        else:
            if any(result != length for result in call.results):
                yield f"{call.call_id} returned {call.results} but is entry {length}"
            ranked_calls.append((2 * length, call))
        if (call.call_id in fired_alarms) != (call.kind == "alarm" and length is not None):
            yield f"the alarm of {call.call_id} {'fired without a commit' if length is None else 'never fired'}"
    latest_started = None
    # Reads of one length may come in any order, so they are sorted by their start.
    for _, call in sorted(ranked_calls, key=lambda pair: (pair[0], pair[1].start)):
        if latest_started is not None and call.end < latest_started.start:
            yield f"{call.call_id} ended before {latest_started.call_id} began, but took effect after it"
        if latest_started is None or call.start > latest_started.start:
            latest_started = call


def find_violations(records, final_states):
    """Return a description of each way in which `records` break the guarantees."""
    violations = [
        f"a subscriber saw a silent gap: {record}" for record in records if record["event"] == "gap"
    ]
    for key, calls in group_calls_by_key(records).items():
        violations += (f"key {key}: {text}" for text in find_key_violations(calls, final_states[key]))
    return violations
