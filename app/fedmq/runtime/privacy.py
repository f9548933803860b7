"""What the aggregator's side must see to, so that the ε it reports is true of the saved model."""

from pathlib import Path

from fedmq_aggregator.storage.database import Database
from fedmq_client.privacy.store import FILE
from fedmq_shared.config.settings import Settings
from fedmq_shared.data.named import NAMES
from fedmq_shared.errors import InputError


def check_public_validation(settings: Settings) -> None:
    """Refuse to take a private run's validation data from the file that it is to protect."""
    if not settings.epsilon or settings.dataset in NAMES:
        return
    if settings.validation:
        private = Path(settings.dataset).expanduser().resolve()
        public = settings.validation.expanduser().resolve()
        if not (public.is_relative_to(private) or private.is_relative_to(public)):
            return
    raise InputError(
        f"Under --epsilon, no part of {settings.dataset} may scale the inputs or steer the run, "
        "since the model would reveal it. Name a few rows that are not private, kept apart from "
        "it, with --validation."
    )


def check_accounts(out: Path) -> None:
    """Refuse to resume a run on one machine if its clients would spend their budgets again."""
    for file in (*out.glob("run.sqlite"), *out.glob("sites/*/run.sqlite")):
        with Database(file.parent, read_only=True) as database:
            clients = database.state().clients
        for name, client in clients.items():
            account = out / "clients" / name / FILE
            if client.epsilon and not (account.exists() or (out / "sites" / name).exists()):
                raise InputError(
                    f"{account} is missing, and must not start afresh. Restore it from a copy, "
                    "or choose another --out."
                )
