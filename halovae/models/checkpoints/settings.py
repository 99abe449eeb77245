"""Makes a family's config from shapes, stated values and defaults, and says what it assumed or could not follow."""

import difflib
import json
import logging
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

import msgspec

from halovae.errors import CheckpointError
from halovae.models.checkpoints.checkpoint import Checkpoint

log = logging.getLogger("halovae")

Config = TypeVar("Config", bound=msgspec.Struct)

_BOOKKEEPING = ("architectures", "auto_map", "dropout", "dtype", "model_type", "torch_dtype")
_PREFERENCES = ("sample_size", "force_upcast")  # they choose how the model runs, and were not trained
_GIVEN = "the config that was given"
_ROUNDING = 2**-7  # the relative error of a constant that was saved in bfloat16
_SIMILARITY_OF_A_TYPO = 0.8
_VALUES_IN_A_MESSAGE = 6


@dataclass(frozen=True)
class ConfigKeys:
    """What a family knows about the keys of real configs, beyond the fields of its own."""

    aliases: Mapping[str, str] = field(default_factory=dict)  # the field for which a key is another name
    # The values that the model implements. With any other it cannot load if `required`, and is in doubt if `expected`.
    required: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    expected: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    harmless: tuple[str, ...] = ()  # keys that change no result, or only say what shapes show
    trained: tuple[str, ...] = ()  # fields for which any value but the default is a warning

    def stated(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Returns all that the checkpoint and the caller state, under the fields' names. A value may be None."""
        return {**self.translated(checkpoint.config), **checkpoint.constants, **self.translated(checkpoint.overrides)}

    def translated(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a config under the fields' names, with the keys of inner objects joined by dots."""
        flat: dict[str, Any] = {}
        for key, value in config.items():
            if isinstance(value, Mapping) and key not in _BOOKKEEPING:
                flat |= {f"{key}.{inner_key}": inner_value for inner_key, inner_value in value.items()}
            else:
                flat[str(key)] = value
        by_alias = {self.aliases[key]: value for key, value in flat.items() if key in self.aliases}
        return by_alias | {key: value for key, value in flat.items() if key not in self.aliases}


@dataclass(frozen=True)
class Settings(Generic[Config]):
    config: Config
    assumed: dict[str, Any]  # the fields that neither shapes nor any config gave
    # The reasons why the model may not be what the checkpoint or the caller means. Export refuses it for these, but
    # it loads, so that `validate` can replay the overrides of any bundle.
    doubts: tuple[str, ...] = ()

    def with_doubt(self, doubt: str) -> Self:
        return replace(self, doubts=(*self.doubts, doubt))


def configure(
    checkpoint: Checkpoint,
    kind: type[Config],
    keys: ConfigKeys,
    *,
    measured: Mapping[str, Any],
    defaults: Mapping[str, Any],
    unused: Collection[str] = (),
) -> Settings[Config]:
    """Returns a config of the class `kind`.

    Each field comes from the first of these that has it: what was `measured` from the tensors' shapes, what is stated,
    `defaults`, and the defaults of the class. `measured` may have keys that are no fields, to check stated ones by.
    The `unused` fields cannot affect this checkpoint's results, so they never count as assumed.
    """
    fields = kind.__struct_fields__
    stated = {key: value for key, value in keys.stated(checkpoint).items() if value is not None}
    doubts = [*_unknown_keys(checkpoint, keys, stated, fields, measured), *_unimplemented(checkpoint, keys, stated)]
    values = {**defaults, **stated, **measured}
    for key in fields:
        if not _is_finite(values.get(key)):
            raise CheckpointError(f"{key} for {checkpoint.name} must be finite, found {format_value(values[key])}")
    try:
        config = msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"the config of {checkpoint.name} is not usable: {error}") from error
    doubts += _contradictions(checkpoint, keys, stated, measured)
    _warn_of_untrained_values(config, keys)

    unsettled = [key for key in fields if key not in measured and key not in stated and key not in unused]
    assumed = {key: getattr(config, key) for key in unsettled if getattr(config, key) is not None}
    return Settings(config, assumed, tuple(doubts))


def mirrored(measured: Mapping[str, Any], counterparts: Mapping[str, str]) -> dict[str, Any]:
    """Returns placeholders for the fields of a part that the checkpoint lacks, from the other part's.

    `counterparts` gives the decoder's field for each of the encoder's.
    """
    placeholders = {}
    for encoder_field, decoder_field in counterparts.items():
        if encoder_field not in measured:
            placeholders[encoder_field] = measured[decoder_field]
        if decoder_field not in measured:
            placeholders[decoder_field] = measured[encoder_field]
    return placeholders


def describe_settings(values: Mapping[str, Any]) -> str:
    """Returns config values as short text of the form `key=value, ...`."""
    return ", ".join(f"{key}={format_value(value)}" for key, value in values.items())


def describe_assumed(assumed: Mapping[str, Any]) -> str:
    """Returns the message that tells a user what was assumed, and how to change it."""
    return (
        f"the checkpoint does not state these values, so they are assumed: {describe_settings(assumed)}; "
        "to change one, give it in a JSON file with --config (config= in Python)"
    )


def format_value(value: Any) -> str:
    """Returns a config's value as JSON has it, and of a long list only the start."""
    if isinstance(value, float):
        return f"{value:.6g}"
    if not isinstance(value, list | tuple):
        return json.dumps(value, default=repr)
    items = [format_value(item) for item in value]
    if len(items) > _VALUES_IN_A_MESSAGE:
        items = [*items[:2], f"... {len(items)} values"]
    return f"[{', '.join(items)}]"


def _unknown_keys(
    checkpoint: Checkpoint,
    keys: ConfigKeys,
    stated: Mapping[str, Any],
    fields: Collection[str],
    measured: Mapping[str, Any],
) -> Iterator[str]:
    """Yields a doubt for each of the caller's keys that nothing reads, and for the checkpoint's that look misspelt.

    Its others get a warning. Trainers leave all kinds of notes in a config, and the source's code ignores them too.
    """
    known = {*fields, *measured, *keys.required, *keys.expected, *keys.harmless, *_BOOKKEEPING}
    settable = [key for key in (*fields, *keys.aliases) if keys.aliases.get(key, key) not in measured]
    given = keys.translated(checkpoint.overrides)
    unknown = []
    for key in stated:
        if key in known or key.startswith("_"):
            continue
        meant = difflib.get_close_matches(key.lower(), settable, n=1, cutoff=_SIMILARITY_OF_A_TYPO)
        problem = f"the config key {key} means nothing to halovae for {checkpoint.name}"
        if key in given:
            yield f"{problem}; did you mean {meant[0]}?" if meant else f"{problem}; leave it out"
        elif meant and keys.aliases.get(meant[0], meant[0]) not in stated:
            yield f"{problem}; did you mean {meant[0]}? Correct it, or state that key with --config"
        else:
            unknown.append(key)
    if unknown:
        names = ", ".join(sorted(unknown))
        log.warning("these config keys mean nothing to halovae for %s, and are ignored: %s", checkpoint.name, names)


def _unimplemented(checkpoint: Checkpoint, keys: ConfigKeys, stated: Mapping[str, Any]) -> Iterator[str]:
    for key, implemented in {**keys.required, **keys.expected}.items():
        if key not in stated:
            continue
        value = stated[key]
        items = value if isinstance(value, list | tuple) else [value]  # a list has an item for each level
        if all(item in implemented for item in items):
            continue
        wanted = format_value(implemented[0]) if implemented else "[]"
        problem = f"{key} is {format_value(value)} for {checkpoint.name}, and halovae implements only {wanted}"
        if key in keys.required:
            raise CheckpointError(f"{problem}; this variant of the model is not supported")
        yield f"{problem}; if that is right for these weights, state it with --config"


def _contradictions(
    checkpoint: Checkpoint, keys: ConfigKeys, stated: Mapping[str, Any], measured: Mapping[str, Any]
) -> Iterator[str]:
    """Warns of each value that gives way to a different one from a stronger source. The caller's never should."""
    sources = {
        "the checkpoint's config": keys.translated(checkpoint.config),
        "the checkpoint's tensors": checkpoint.constants,
        _GIVEN: keys.translated(checkpoint.overrides),
        "the shapes of the weights": measured,
    }
    for key in stated:
        if key in _PREFERENCES or key.startswith("_"):
            continue
        *weaker, strongest = [name for name, values in sources.items() if values.get(key) is not None]
        used = sources[strongest][key]
        for name in weaker:
            if _agree(sources[name][key], used):
                continue
            values = f"{format_value(sources[name][key])} by {name}, but {format_value(used)} by {strongest}"
            if name == _GIVEN:
                yield f"{checkpoint.name}: {key} is {values}; leave it out"
            else:
                log.warning("%s: %s is %s, which is used", checkpoint.name, key, values)


def _warn_of_untrained_values(config: msgspec.Struct, keys: ConfigKeys) -> None:
    for entry in msgspec.structs.fields(config):
        value = getattr(config, entry.name)
        if entry.name in keys.trained and value != entry.default:
            log.warning(
                "%s is %s, but the released model was trained with %s; expect artefacts unless these weights were "
                "trained with the new value",
                entry.name,
                format_value(value),
                format_value(entry.default),
            )


def _agree(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_agree, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=_ROUNDING)
    return bool(first == second)


def _is_finite(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(_is_finite(item) for item in value)
    return not isinstance(value, float) or math.isfinite(value)
