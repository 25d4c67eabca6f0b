"""Once the job is told to stop, the death of wandb's service does not matter. All of wandb's private names.

The service is a Go program, which unblocks SIGTERM and so cannot be shielded. After its death every call of
wandb raises, in the step that we need to finish and in each `finally` and exit hook. All those calls share
one connection, so that is what we patch: what is sent to a dead service is dropped, and its answers are
empty. If the names for that are gone, the public `log` and `finish` swallow their errors instead.

With no notice, errors stay as they are. Slurm signals children first, so the first error waits for one.
"""

from __future__ import annotations

import functools
import importlib
import threading
import time
from collections.abc import Callable
from typing import Any

from preempt._imports import when_imported
from preempt._log import log
from preempt._torch_private import TorchFeature

_NOTICE_WITHIN_S = 3.0
_CLIENT, _PROCESS = "wandb.sdk.lib.service.service_client", "wandb.sdk.lib.service.service_process"
_MAILBOX, _HANDLE = "wandb.sdk.mailbox.mailbox", "wandb.sdk.mailbox.response_handle"


def _examples() -> dict[str, Any]:
    try:
        mailbox = importlib.import_module(_MAILBOX).Mailbox(None, None)
        importlib.import_module(_HANDLE).MailboxResponseHandle("", asyncer=None, cancel=None)
    except (ImportError, AttributeError, TypeError):
        mailbox = None
    return {"wandb's Mailbox": mailbox}


CONNECTION = TorchFeature(
    (
        f"{_CLIENT}:ServiceClient._send_server_request",
        f"{_CLIENT}:ServiceClient.close",
        f"{_PROCESS}:ServiceProcess.join",
        f"{_MAILBOX}:MailboxClosedError",
        f"{_MAILBOX}:Mailbox.require_response",
        f"{_MAILBOX}:Mailbox.close",
        f"{_HANDLE}:HandleAbandonedError",
        f"{_HANDLE}:MailboxResponseHandle.wait_async",
        f"{_HANDLE}:MailboxResponseHandle.abandon",
        "wandb.proto.wandb_server_pb2:ServerResponse",
        "wandb's Mailbox._asyncer",
        "wandb's Mailbox._cancel",
    ),
    "if Slurm's SIGTERM ends wandb's service, only wandb's log() and finish() are kept from raising",
    _examples,
)


class _Service:
    def __init__(self) -> None:
        self.has_notice: Callable[[], object] = lambda: False
        self.gone_at: float | None = None
        self._said = threading.Lock()

    def expect(self, has_notice: Callable[[], object]) -> None:
        self.has_notice = has_notice
        self.mark_new()

    def mark_new(self) -> None:
        self.gone_at = None

    def mark_gone(self) -> None:
        self.gone_at = self.gone_at or time.monotonic()

    def is_excused(self) -> bool:
        """Blocking wandb's event loop here costs nothing, as it has nobody left to talk to."""
        self.mark_gone()
        while not self.has_notice():
            if time.monotonic() > (self.gone_at or 0) + _NOTICE_WITHIN_S:
                return False
            time.sleep(0.02)
        if self._said.acquire(blocking=False):
            log.info("wandb's service has ended with the job, so what is logged from here on is dropped")
        return True


_service = _Service()


def excuse_death_when(has_notice: Callable[[], object]) -> None:
    """Holds beyond the guard, for `wandb.finish()` and the exit hooks, until it is called again."""
    _service.expect(has_notice)
    _await_wandb()


@functools.cache
def _await_wandb() -> None:
    when_imported("wandb", _patch)


def _patch(wandb: Any) -> None:
    if not hasattr(wandb, "init"):  # wandb's folder of runs passes for a package where there is no other.
        return
    _patch_init(wandb)
    if CONNECTION.available():
        _patch_connection()
    else:
        _patch_public_calls(wandb)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    stock = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs)))


def _patch_init(wandb: Any) -> None:
    def init(stock: Any, *args: Any, **kwargs: Any) -> Any:
        _service.mark_new()  # It may start a new service.
        try:
            return stock(*args, **kwargs)
        except Exception as error:
            if isinstance(error, wandb.errors.UsageError) or not _service.is_excused():
                raise
            return stock(*args, **{**kwargs, "mode": "disabled"})

    _wrap(wandb, "init", init)


def _patch_connection() -> None:
    client, process, mailboxes, handles = map(importlib.import_module, (_CLIENT, _PROCESS, _MAILBOX, _HANDLE))
    empty_response = importlib.import_module("wandb.proto.wandb_server_pb2").ServerResponse

    async def write(stock: Any, *args: Any, **kwargs: Any) -> None:
        try:
            await stock(*args, **kwargs)
        except OSError:
            if not _service.is_excused():
                raise

    def close(stock: Any, mailbox: Any) -> None:
        _service.mark_gone()
        stock(mailbox)

    def require_response(stock: Any, mailbox: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(mailbox, *args, **kwargs)
        except mailboxes.MailboxClosedError:
            if not _service.is_excused():
                raise
        handle = handles.MailboxResponseHandle("", asyncer=mailbox._asyncer, cancel=mailbox._cancel)
        handle.abandon()
        return handle

    async def wait(stock: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return await stock(*args, **kwargs)
        except handles.HandleAbandonedError:
            # While the service lives, it is wandb that has cancelled the request.
            if _service.gone_at is None or not _service.is_excused():
                raise
            return empty_response()

    def join(stock: Any, service: Any) -> Any:
        code = stock(service)  # `wandb.teardown()` exits with it.
        return 0 if code and _service.is_excused() else code

    _wrap(client.ServiceClient, "_send_server_request", write)
    _wrap(client.ServiceClient, "close", write)
    _wrap(mailboxes.Mailbox, "close", close)
    _wrap(mailboxes.Mailbox, "require_response", require_response)
    _wrap(handles.MailboxResponseHandle, "wait_async", wait)
    _wrap(process.ServiceProcess, "join", join)


def _patch_public_calls(wandb: Any) -> None:
    def call(stock: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except Exception:
            if not _service.is_excused():
                raise
            return None

    run = getattr(wandb, "Run", None) or wandb.sdk.wandb_run.Run
    for name in ("log", "finish", "__exit__"):
        _wrap(run, name, call)
    if wandb.run is not None:
        _wrap(wandb, "log", call)  # `init` has bound it to the stock method.
