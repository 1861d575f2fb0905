import sys

import pytest

from megatron_ext.parallel import mcore
from tests.support.runs import train


@pytest.mark.skipif(mcore.HAS_TRANSFORMER_ENGINE, reason="A working one is installed.")
@pytest.mark.parametrize(
    "error", ["ImportError('undefined symbol: _ZN3c10')", "OSError('libcudnn.so.9: no such file')"]
)
def test_one_that_is_installed_but_broken_is_named(tmp_path, monkeypatch, log, plain_run, error):
    assert mcore._transformer_engine_fault() is None
    (tmp_path / "transformer_engine").mkdir()
    (tmp_path / "transformer_engine" / "pytorch.py").write_text(f"raise {error}")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        monkeypatch.setattr(mcore, "TRANSFORMER_ENGINE_FAULT", mcore._transformer_engine_fault())
        with pytest.raises(ImportError):  # This is what megatron-core is ready for.
            import transformer_engine  # noqa: F401
    finally:
        del sys.modules["transformer_engine"]
    train(*plain_run, "train.max_steps=1", "eval.max_prompts=1")
    kind, message, _ = error.replace("(", "").split("'")
    assert f"Transformer Engine is installed but can't be imported ({kind}: {message})" in log.text
