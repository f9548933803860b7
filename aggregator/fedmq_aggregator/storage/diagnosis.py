"""Finds, in the record of a run that accepted no update, why that was."""

from fedmq_aggregator.storage.database import Database

_SKIP_CAUSES = {
    "policy": "by its own choice. Raise --alpha, or set --policy always",
    "battery": "for its battery. Charge it, or lower its --min-battery",
    "temperature": "for its temperature. Cool it, or raise its --max-temperature",
    "bytes": "to keep within its --daily-bytes. Raise that",
    "privacy": "as its privacy budget is spent",
    "memory": "for lack of memory. Choose a smaller model or --batch-size",
}


def why_untrained(database: Database) -> str:
    """The cause and the fix, from the client that came nearest to being accepted."""
    for entry, _ in database.entries():
        return f"The update of {entry.client} was {entry.verdict}: {entry.reason}."
    for row in database.rounds():
        for client, cause in row.get("failures", {}).items():
            return f"No client can train. See the log of {client} for its {cause!r}."
    joiners_first = "SELECT client, action, reason FROM choices ORDER BY action, round DESC"
    for client, action, reason in database.sql.execute(f"{joiners_first} LIMIT 1"):
        if action == "skipped":
            return f"Every client skipped, {client} {_SKIP_CAUSES.get(reason, 'among them')}."
        return f"{client} joined, but no update came in time. Raise --deadline or any --budget."
    return "No client answered. See their logs."
