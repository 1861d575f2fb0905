"""Finds the taps that a new draft must keep, because hidden states for them are already stored or served."""

from megatron_ext.features.cache import cached_taps
from megatron_ext.methods import AnyMethod
from megatron_ext.run.session import Session


def taps_in_use(session: Session, method: AnyMethod) -> list[int] | None:
    """Returns a resumed run's taps, or the conventional ones if a server or a cache has those. Otherwise it is None."""
    features, resumed_run = session.config.features, session.resumed_run
    if resumed_run and resumed_run.method == method.name:
        return resumed_run.spec["taps"]
    conventional = method.conventional_taps(session.files.layer_count)
    is_used = features.servers or (conventional and cached_taps(session.config.features_folder) == [conventional])
    return conventional if is_used else None
