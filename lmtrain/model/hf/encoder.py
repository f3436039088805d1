"""The encoder `hf`. The model's embeddings and output matrix belong to lmtrain's input and head."""

import inspect
import json
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lmtrain.config.components import HfOptions
from lmtrain.encoders.base import State, attention_multiply_adds
from lmtrain.encoders.dropout import dropout
from lmtrain.encoders.windowed import Windowed
from lmtrain.inputs.table import StartToken
from lmtrain.model.hf import loading
from lmtrain.model.hf.form import Form, measure_form, mismatch, probe_ids, probing
from lmtrain.runtime.files import format_header, parse_stored

BLUEPRINT = "encoder._extra_state"  # the blueprint's key in a model's state_dict
_VERSION = 2  # version 1 has no `start`
_LONGEST_DEFAULT_CONTEXT = 2048


@dataclass
class Blueprint:
    """What is needed beside the weights to rebuild or export the model without the Hub."""

    config: dict[str, Any]
    form: Form
    files: dict[str, str]
    has_bias: bool
    caches: bool = True  # whether it has a plain key-value cache. If not, each step reads the window again
    separates_documents: bool = False  # whether `position_ids` that restart keep packed documents apart
    start: StartToken | None = None  # None if <eos> also starts a row

    def to_tensor(self) -> Tensor:
        text = json.dumps(format_header("blueprint", _VERSION) | {"blueprint": asdict(self)})
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, stored: Tensor) -> "Blueprint":
        text = stored.cpu().numpy().tobytes().decode()
        fields = parse_stored(text, "blueprint", _VERSION, "the encoder's description")["blueprint"]
        start = fields.get("start")
        return cls(**fields | {"form": Form(*fields["form"]), "start": start and StartToken(*start)})


class _Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training)


class HfEncoder(Windowed):
    """Its output is (h - shift) · scale, where scale is the model's logit scale. Only old runs have a shift."""

    builder = "lmtrain.model.hf.assembly:build"
    has_transformers_form = True
    window_key = "encoder.context, up to the model's positions,"

    shift: Tensor
    scale: Tensor

    def __init__(self, options: HfOptions, seq_len: int, model: Any, blueprint: Blueprint) -> None:
        """Keeps the body of `model`, and removes its input embeddings in place."""
        nn.Module.__init__(self)
        self.options = options
        self.blueprint = blueprint
        self.dim = model.get_output_embeddings().in_features
        self.window = _window(options, seq_len, model.config)
        if options.checkpointing:
            if not model.supports_gradient_checkpointing:
                raise mismatch(model, "it has no gradient checkpointing, so leave encoder.checkpointing out")
            model.gradient_checkpointing_enable({"use_reentrant": False})
            model.disable_input_require_grads()
        model.set_input_embeddings(nn.Identity())
        self.body = loading.body_of(model).train()
        # transformers is renaming this argument, one model at a time.
        self._cache_argument = (
            "cache" if "cache" in inspect.signature(self.body.forward).parameters else "past_key_values"
        )
        _speed_up(self.body)
        self._freeze(options.freeze)
        self.register_buffer("shift", torch.zeros(self.dim))
        self.register_buffer("scale", torch.ones(self.dim))

    @classmethod
    def of(cls, options: HfOptions, seq_len: int, model: Any, files: dict[str, str]) -> "HfEncoder":
        """Wraps `model`, and refuses it if the encoder doesn't reproduce its logits."""
        embedding = model.get_input_embeddings()
        output = model.get_output_embeddings()
        ids = probe_ids(model)
        if not isinstance(output, nn.Linear):
            raise mismatch(model, "its output layer is not one matrix")
        config = loading.without_code(json.loads(model.config.to_json_string(False)))
        form = measure_form(model)
        with probing(model):
            expected = model(input_ids=ids, use_cache=False).logits
            embedded = embedding.weight[ids]
        encoder = cls(options, seq_len, model, Blueprint(config, form, files, output.bias is not None))

        def agrees(hidden: Tensor, positions: slice) -> bool:
            logits = form.logits(hidden, output.weight, output.bias)
            return torch.allclose(logits, expected[:, positions], rtol=1e-4, atol=1e-4 * float(expected.abs().max()))

        with probing(encoder):
            try:
                is_same = agrees(encoder.encode(embedded[:, :-1]), slice(-1))  # which also shows that it is causal
            except (AttributeError, RuntimeError, TypeError, ValueError) as error:
                raise mismatch(model, f"its body doesn't run on embeddings alone ({error})") from error
            if not is_same:
                raise mismatch(model, "it is not a causal body between an embedding table and an output matrix")
            try:
                cache = encoder.encode_after(embedded[:, :3], ())[1]
                encoder.blueprint.caches = agrees(encoder.encode_after(embedded[:, 3:], cache)[0], slice(3, None))
            except Exception:  # models with other kinds of cache raise all sorts of errors
                encoder.blueprint.caches = False
            try:
                before = embedded[:, -2:]
                positions = torch.cat([torch.arange(part.shape[1], device=ids.device) for part in (before, embedded)])
                packed = encoder.encode_documents(torch.cat([before, embedded], 1), positions[None])
                encoder.blueprint.separates_documents = agrees(packed[:, before.shape[1] :], slice(None))
            except (TypeError, ValueError):  # it takes no positions
                encoder.blueprint.separates_documents = False
        return encoder

    @classmethod
    def window_for(cls, options: HfOptions, seq_len: int) -> int:
        return _window(options, seq_len, loading.checked_config(options, seq_len))

    @classmethod
    def download(cls, options: HfOptions) -> None:
        if options.pretrained:
            loading.download(options.model or "")

    @classmethod
    def restored(cls, options: HfOptions, seq_len: int, stored: Tensor) -> "HfEncoder":
        blueprint = Blueprint.from_tensor(stored)
        return cls(options, seq_len, loading.uninitialised_model(loading.stored_config(blueprint.config)), blueprint)

    @property
    def separates_documents(self) -> bool:  # type: ignore[override]
        return self.blueprint.separates_documents

    def get_extra_state(self) -> Tensor:
        return self.blueprint.to_tensor()

    def set_extra_state(self, state: Tensor) -> None:
        self.blueprint = Blueprint.from_tensor(state)

    def drop(self, x: Tensor) -> Tensor:
        return x  # the body has its own dropout

    def encode(self, x: Tensor) -> Tensor:
        return self._run(x, use_cache=False)

    def encode_documents(self, x: Tensor, positions: Tensor) -> Tensor:
        """Without a cache or a mask, `transformers` takes each restart of the positions for a new sequence."""
        return self._run(x, use_cache=False, position_ids=positions)

    def encode_after(self, x: Tensor, cache: State) -> tuple[Tensor, State]:
        if not self.blueprint.caches:
            return self.encode(x), ()
        layers = list(zip(cache[::2], cache[1::2], strict=True))
        past = loading.library().DynamicCache(layers or None)
        hidden = self._run(x, use_cache=True, **{self._cache_argument: past})
        return hidden, tuple(part for layer in past.layers for part in (layer.keys, layer.values))

    def _run(self, x: Tensor, **arguments: Any) -> Tensor:
        hidden = self.body(inputs_embeds=x * self.blueprint.form.embedding_scale, **arguments)[0]
        return (hidden - self.shift) * self.scale

    def floats_per_token(self, seq_len: int, on_gpu: bool) -> int:
        """A block holds about one and a half values for each input and output of its matrices."""
        blocks = [sum(sum(p.shape) for p in block.parameters() if p.dim() == 2) for block in self.blocks_to_shard()]
        return int(
            max(blocks, default=0) + (len(blocks) * self.dim if self.options.checkpointing else 1.5 * sum(blocks))
        )

    def multiply_adds_per_token(self, seq_len: int) -> float:
        """Only the experts that a token is routed to count. Every layer is taken to attend over the whole sequence."""
        config = self.body.config
        heads = getattr(config, "num_attention_heads", 0)
        width = heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        attention = len(self.blocks_to_shard()) * attention_multiply_adds(width, seq_len)
        return super().multiply_adds_per_token(seq_len) - _idle_expert_weights(self.body) + attention

    def blocks_to_shard(self) -> list[nn.Module]:
        lists = (module for module in self.body.modules() if isinstance(module, nn.ModuleList))
        return list(max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=nn.ModuleList()))

    def _freeze(self, count: int) -> None:
        if not count:
            return
        blocks = self.blocks_to_shard()
        lookups = [module for module in self.body.modules() if isinstance(module, nn.Embedding)]
        frozen = [self.body] if count >= len(blocks) else [*lookups, *blocks[:count]]
        for module in frozen:
            module.requires_grad_(False)


def _window(options: HfOptions, seq_len: int, config: Any) -> int:
    longest = min(loading.positions(config) or _LONGEST_DEFAULT_CONTEXT, _LONGEST_DEFAULT_CONTEXT)
    return options.context or (max(longest, seq_len) if options.pretrained else seq_len)


def _idle_expert_weights(body: Any) -> int:
    """The weights of a mixture of experts that a token doesn't reach. They are stacked as [experts, out, in]."""
    stacks = [param for name, param in body.named_parameters() if ".experts." in name and param.dim() == 3]
    chosen = getattr(body.config, "num_experts_per_tok", None)
    return sum((len(stack) - chosen) * stack.shape[1:].numel() for stack in stacks) if chosen else 0


def _speed_up(body: nn.Module) -> None:
    """Replaces dropout and GELU by equivalents that make fewer passes over memory."""
    for parent in list(body.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Dropout:
                setattr(parent, name, _Dropout(child.p))
            elif type(child) is loading.library().activations.NewGELUActivation:
                setattr(parent, name, nn.GELU("tanh"))
