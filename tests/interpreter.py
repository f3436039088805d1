"""Triton's interpreter, without the work that it repeats for every call within a kernel."""

import dataclasses

import pytest


def ask_for_triton(monkeypatch):
    pytest.importorskip("triton")
    from triton.runtime import interpreter

    patched, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__
    builder = interpreter.interpreter_builder

    def patch_once(function):
        is_new = function.__module__ not in patched
        patched.add(function.__module__)
        return patch(function) if is_new else None

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", lambda *a, **k: patched.clear() or launch(*a, **k))
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    monkeypatch.setenv("LMTRAIN_TRITON", "1")
