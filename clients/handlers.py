"""Every order that a client answers, and what it may say when it cannot."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from bise_pruning.errors import BiseError
from clients.node.client import Client, Node
from clients.node.memory import advice, is_out_of_memory
from clients.node.site import SiteNode
from clients.node.store import saving_together
from clients.phases import (
    crossfit,
    crowds,
    cutting,
    features,
    finetune,
    head,
    identifier,
    scoring,
    search,
    secure,
    startup,
    suspects,
    thresholds,
    training,
)
from clients.phases.private import gate
from clients.phases.private.table import RELEASES
from fl_debias.base.errors import RunError, UserError
from fl_debias.base.storage import syncing_once
from fl_debias.base.tensors import prefixed
from fl_debias.data.images.decoded import UnreadableImage
from fl_debias.debiasing.stages import STAGES
from fl_debias.protocol.crossfit import FeatureMoments, LeaveOneOut
from fl_debias.protocol.envelopes import Failure, Order, Reply, pack, unpack
from fl_debias.protocol.features import ComputeFeatures
from fl_debias.protocol.finetune import CountHits, Finetune
from fl_debias.protocol.head import InputLengths, InputMoments, TryHeads
from fl_debias.protocol.identifier import InferBias, TrainIdentifier
from fl_debias.protocol.masks import request_digest
from fl_debias.protocol.releases import Release
from fl_debias.protocol.requests import A, Question, Request
from fl_debias.protocol.scoring import Choose, CountTestScores, OwnFigures, Score
from fl_debias.protocol.search import (
    LayerMoments,
    MaskEpoch,
    MaskGradient,
    MaskSaliency,
    TrainProbes,
    ValidateMasks,
)
from fl_debias.protocol.secure import Deal, OfferKey, Unmask
from fl_debias.protocol.sums import S, Sum, Total, encode
from fl_debias.protocol.suspects import Cluster, Examine, TakeAsBias
from fl_debias.protocol.thresholds import CountTrainingScores
from fl_debias.protocol.training import OwnUpdate, Train, WarmUp

HANDLERS: dict[str, tuple[type[Any], Callable[[Client, Any], Any]]] = {}
CLIENTS_IN_A_BATCH = 64
log = logging.getLogger("flwr.fl_debias")


def adds(kind: type[Request[S]], handler: Callable[[Client, Any], S]) -> None:
    HANDLERS[kind.__name__] = kind, handler


def releases(kind: type[Release], handler: gate.Handler) -> None:
    HANDLERS[kind.__name__] = kind, handler


def discloses(kind: type[Question[A]], handler: Callable[[Client, Any], A]) -> None:
    HANDLERS[kind.__name__] = kind, handler


discloses(OfferKey, secure.offer_key)
discloses(Deal, secure.deal)
discloses(Unmask, secure.unmask)
adds(TrainIdentifier, identifier.train)
adds(InferBias, identifier.infer_bias)
adds(WarmUp, training.warm_up)
adds(Train, training.train)
releases(InputLengths, head.lengths)
releases(InputMoments, head.moments)
adds(TryHeads, head.try_heads)
adds(Cluster, suspects.cluster)
adds(Examine, suspects.examine)
adds(TakeAsBias, suspects.take_as_bias)
adds(TrainProbes, search.train_probes)
adds(MaskGradient, search.gradient)
adds(MaskEpoch, search.epoch)
adds(ValidateMasks, search.validate)
adds(MaskSaliency, cutting.saliencies)
adds(LayerMoments, cutting.moments)
adds(Finetune, finetune.finetune)
adds(CountHits, finetune.hits)
releases(FeatureMoments, crossfit.moments)
releases(LeaveOneOut, crossfit.leave_one_out)
releases(CountTrainingScores, thresholds.count)
releases(Score, scoring.score)
releases(CountTestScores, scoring.count_scores)
discloses(ComputeFeatures, features.compute)
discloses(Choose, scoring.choose)
discloses(OwnUpdate, training.own_update)
discloses(OwnFigures, scoring.own_figures)

HANDLERS |= {kind.__name__: (kind, handler) for kind, handler in RELEASES.items()}
HANDLERS |= {kind.__name__: (kind, handler) for kind, handler in startup.HANDLERS.items()}


@syncing_once()
def answer(node: Node, order: Order, names: Sequence[str], debug: bool = False) -> Reply:
    """One reply for all these clients. With `debug`, an unexpected exception is passed on."""
    answers = _Answers(node, order)
    reply = answers.reply
    for start in range(0, len(names), CLIENTS_IN_A_BATCH):
        batch = names[start : start + CLIENTS_IN_A_BATCH]
        with answers.states_together(batch):
            for name in batch:
                try:
                    answers.add(name)
                except Exception as error:
                    known = _known_failure(error, order.kind)
                    reply.failures[name] = known or _unexpected(error, name, debug)
    if isinstance(node, SiteNode):
        node.record(order, reply)
    return reply


class _Answers:
    """The reply to one order, as each client adds to it."""

    def __init__(self, node: Node, order: Order) -> None:
        self.node, self.order, self.reply = node, order, Reply()
        kind, self.handler = HANDLERS.get(order.kind) or _in_modules()[order.kind]
        self.asked = unpack(kind, order.fields, order.tensors)
        needs_digest = order.masking or (isinstance(self.asked, Release) and self.asked.noise)
        self.digest = request_digest(order, self.asked) if needs_digest else ""
        self.total: Total | None = None

    def states_together(self, batch: Sequence[str]) -> AbstractContextManager[None]:
        """A batch's private states are read before it trains, and written afterwards."""
        if len(batch) == 1 or not isinstance(self.asked, Train):
            return nullcontext()
        for name in batch:
            with suppress(Exception):  # it comes again in the client's turn
                self._client(name).store.read_ahead(self.asked.versions.get(name))
        return saving_together()

    def add(self, name: str) -> None:
        client, order, asked, reply = self._client(name), self.order, self.asked, self.reply
        torch.set_num_threads(client.config.threads)
        gate.admit(client, asked)
        if client.config.privacy.secure:
            secure.admit(client, order, asked)
            client = crowds.as_summed(client, order.masking)
        if not isinstance(asked, Release):
            own: Any = self.handler(client, asked)
        elif asked.noise:
            own = gate.release(client, order, asked, self.handler, self.digest)
        else:
            own = asked.exact(self.handler(client, asked))
        if isinstance(asked, Request):
            self._add_sums(client, own)
        else:
            fields, tensors = pack(own)
            reply.tensors.update(prefixed(str(len(reply.answers)), tensors))
            reply.answers[name] = fields

    def _add_sums(self, client: Client, own: Sum) -> None:
        order, asked, tensors = self.order, self.asked, self.reply.tensors
        if client.config.privacy.secure:
            words = encode(own, asked.layout(client.run.schema), order.among)
            if (sent := secure.mask(client, order, asked, words, self.digest)) is not None:
                tensors["sums"] = sent.add_(tensors.get("sums", 0))
        else:
            self.total = self.total or Total(asked.layout(client.run.schema), order.among)
            self.total.add(own)
            tensors["sums"] = self.total.words

    def _client(self, name: str) -> Client:
        return self.node.client(self.order.briefing, name, has_begun=self.asked.category != "query")


def _in_modules() -> dict[str, tuple[type[Any], Callable[[Client, Any], Any]]]:
    """The handlers of the phases that stand in one module."""
    tables = [stage.module.HANDLERS for stage in STAGES.values() if stage.module]
    return {kind.__name__: (kind, own[kind]) for own in tables for kind in own}


def _known_failure(error: Exception, kind: str) -> Failure | None:
    if isinstance(error, UnreadableImage):
        log.error("%s", error)  # a file's name may be a patient's
        return Failure("one of its images cannot be read; see its log.")
    if isinstance(error, UserError | RunError | BiseError):
        return Failure(str(error), is_bad_data=isinstance(error, UserError))
    return Failure(advice(kind)) if is_out_of_memory(error) else None


def _unexpected(error: Exception, name: str, debug: bool) -> Failure:
    """Its text may quote data, so it stays in this node's log."""
    log.exception("An order could not be answered")
    if debug:
        raise RunError(f"Client '{name}' raised {error!r}") from error
    return Failure(f"it raised {type(error).__name__}; see its log.")
