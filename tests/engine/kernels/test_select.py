import logging
from typing import get_args

import pytest

from engine.errors import StartupError
from engine.kernels import select
from engine.kernels.library import VNNI_OF_SET, cpu_has, is_permitted
from engine.kernels.select import available_kernels, select_kernels
from engine.settings import EngineSettings


def test_every_set_that_the_processor_runs_was_built():
    assert available_kernels() == [*filter(is_permitted, filter(cpu_has, VNNI_OF_SET)), "torch"]


def test_the_option_offers_every_cpu_set():
    offered = get_args(EngineSettings.model_fields["kernels"].annotation)
    assert set(offered) >= {"auto", *VNNI_OF_SET, "torch"}


def test_auto_takes_the_best_set_and_a_name_takes_its_own(monkeypatch, caplog):
    monkeypatch.setattr(select, "cpu_has", lambda name: cpu_has(name) and is_permitted(name))
    assert select_kernels("auto", 1).name == available_kernels()[0]
    assert [select_kernels(name, 1).name for name in available_kernels()] == available_kernels()
    assert not caplog.records


def test_a_set_that_the_processor_lacks_is_refused_with_the_choices(monkeypatch):
    monkeypatch.setattr(select, "cpu_has", lambda feature: feature == "portable")
    with pytest.raises(StartupError, match=r"cannot run the avx512 .* auto, portable, torch"):
        select_kernels("avx512", 1)


def test_without_a_build_auto_warns_and_a_named_set_is_refused(monkeypatch, caplog):
    monkeypatch.setattr(select, "is_built", lambda name: False)
    with caplog.at_level(logging.WARNING):
        assert select_kernels("auto", 1).name == "torch"
    assert "Falling back to torch" in caplog.text
    with pytest.raises(StartupError, match="portable kernels were not built"):
        select_kernels("portable", 1)


def test_auto_warns_when_only_a_slower_set_was_built(monkeypatch, caplog):
    monkeypatch.setattr(select, "cpu_has", lambda feature: True)
    monkeypatch.setattr(select, "is_permitted", lambda name: True)
    monkeypatch.setattr(select, "is_built", lambda name: name == "portable")
    assert select_kernels("auto", 1).name == "portable"
    assert "amx kernels were not built" in caplog.text


def test_the_operating_system_is_named_when_it_refuses_amx(monkeypatch, caplog):
    monkeypatch.setattr(select, "cpu_has", lambda feature: feature in ("amx", "portable"))
    monkeypatch.setattr(select, "is_permitted", lambda name: name != "amx")
    assert select_kernels("auto", 1).name == "portable"
    assert "does not allow AMX" in caplog.text
    with pytest.raises(StartupError, match=r"does not allow AMX.* auto, portable, torch"):
        select_kernels("amx", 1)
