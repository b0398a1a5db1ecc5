"""A pipeline's batches, in a form that Keras reads as it would the data set itself."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import pickle
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import numpy as np

from manyfit.system.stopwatch import spending
from manyfit.training.batches.arrays import weights_of
from manyfit.training.batches.base import Batches, ChunkSource, Position
from manyfit.training.batches.chunks import Chunk, form_of, layout_of
from manyfit.training.batches.fast_forward import FastForward
from manyfit.training.batches.pipeline import BatchReader, DatasetClient, PassRequest
from manyfit.training.batches.pipeline.messages import EPOCH_BEGIN, EPOCH_END
from manyfit.training.compat.keras_api import (
    BACKEND,
    IS_KERAS_2,
    KERAS_VERSION,
    inputs_in,
    keras,
    torch_loader,
)
from manyfit.training.spec import nest

if not IS_KERAS_2:
    from keras.src.trainers.data_adapters import data_adapter_utils
    from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter

_END = object()


class StreamBatches(Batches):
    """One trial's reading of a data set that a pipeline runs."""

    def __init__(
        self,
        client: DatasetClient,
        request: PassRequest,
        class_weight: Mapping[Any, float] | None,
        *,
        restarts: bool = False,
    ) -> None:
        assert request.batch_size is not None
        self._count = client.batches_in_a_pass(request.batch_size)
        self.is_torch, self.restarts = client.is_torch, restarts
        #: The request for the next pass.
        self.request = request
        self._client, self._class_weight = client, class_weight
        self._own_reader: BatchReader | None = BatchReader(client)
        #: Equal for streams that give the same batches.
        self.key = repr((client.endpoint.port, request, class_weight))
        self._fast_forward = FastForward(request.pass_number)
        self._signature: Any = None
        self._error: BaseException | None = None
        self._cause: BaseException | None = None

    @property
    def count(self) -> int | None:
        return self._count

    @property
    def steps(self) -> int | None:
        return self.request.steps

    @functools.cached_property
    def chunk_source(self) -> ChunkSource | None:
        from manyfit.training.batches.stream_chunks import StreamChunks  # Only on Keras 3.

        source = StreamChunks(self)
        return source if form_of(source.samples()[0]) else None

    def prepare(self, model: Any, *, for_snapshot: bool) -> StreamBatches:
        """Build a model of Keras 2 on a real batch, since its graph would know only the ranks."""
        if IS_KERAS_2 and not model.built and (for_snapshot or not self._client.signature):
            tensors = nest.map_leaves(_as_tensor, inputs_in(self.peek()[0]))
            with contextlib.suppress(NotImplementedError):  # It has a `train_step`, and no `call`.
                model.distribute_strategy.run(lambda: model(tensors, training=False))
        return self

    @contextlib.contextmanager
    def for_training(self, model: Any, position: Position) -> Iterator[dict[str, Any]]:
        catching_up = self._fast_forward.around_fit(position, self, self._note_an_epoch)
        with catching_up, self._leaving(), self._for_keras(position) as x:
            yield {"x": x, "steps_per_epoch": self.steps, "shuffle": False}

    @contextlib.contextmanager
    def for_validation(self, model: Any) -> Iterator[dict[str, Any]]:
        with self._leaving(), self._for_keras() as x:
            yield {"validation_data": x}

    @contextlib.contextmanager
    def for_inference(self, model: Any) -> Iterator[dict[str, Any]]:
        with self._for_keras() as x:
            yield {"x": x}

    # For the adapter and the chunks:

    def end_passes(self) -> None:
        if self._own_reader is not None:
            self._own_reader.end_passes()

    def disconnect(self) -> None:
        """Tell the pipeline that it need keep no batches for this trial."""
        if self._own_reader is not None:
            self._own_reader.disconnect()

    def give_up_reader(self) -> BatchReader:
        """Return the reader, whose passes this stream then leaves alone."""
        reader, self._own_reader = self._reader, None
        return reader

    def peek(self) -> list[Any]:
        """Return the first two batches."""
        with contextlib.closing(self.batches(is_peek=True)) as batches:
            return list(itertools.islice(batches, 2))

    def prepared_chunk(self, chunk: Chunk) -> Chunk:
        if chunk.form is None:
            return Chunk.of(self._prepared(chunk.batch(0)))
        stacked = self._prepared(nest.with_leaves(chunk.layout, chunk.leaves), row_axes=2)
        first = nest.map_leaves(lambda leaf: leaf[0, ...], stacked)
        return Chunk(layout_of(stacked), nest.leaves(stacked), chunk.count, form_of(first))

    def note(self, hook: str) -> None:
        """Have the pipeline call one of the data set's hooks before the next pass."""
        self.request = dataclasses.replace(self.request, hooks=self.request.hooks + hook)

    def batches(
        self, number: int | None = None, *, is_peek: bool = False, stacked: bool = False
    ) -> Generator[Any, None, None]:
        """Yield a pass batch by batch or, `stacked`, many batches along a new first axis."""
        request = (
            self.request
            if number is None
            else dataclasses.replace(self.request, pass_number=number)
        )
        if not is_peek:
            self.request = dataclasses.replace(request, pass_number=request.pass_number + 1)
        is_empty = True
        try:
            reader, prepare = self._reader, self._stacked if stacked else self._prepared
            read = reader.chunks(request) if stacked else reader.read(request, is_peek=is_peek)
            with contextlib.closing(read) as batches:
                while True:
                    with spending("input"):
                        if (batch := next(batches, _END)) is _END:
                            break
                        batch = prepare(batch)
                    is_empty = False
                    yield batch
            if is_empty and is_peek:
                raise ValueError("The data set has no batch. Is it a generator that is used up?")
        except (Exception, SystemExit) as error:
            self._error, self._cause = error, error.__cause__
            raise

    def tf_dataset(self, batches: Callable[[bool], Iterator[Any]]) -> Any:
        """Return a data set of `batches(stacked)`. A call into Python is slower than a step."""
        import tensorflow as tf

        self._signature = signature = self._signature or self._signature_of(self.peek())
        stacked = all(type(spec) is tf.TensorSpec for spec in tf.nest.flatten(signature))
        if stacked:
            signature = tf.nest.map_structure(lambda spec: spec._batch(None), signature)
        read = functools.partial(batches, stacked)
        dataset = tf.data.Dataset.from_generator(read, output_signature=signature)
        return dataset.unbatch() if stacked else dataset

    @property
    def _reader(self) -> BatchReader:
        self._own_reader = self._own_reader or BatchReader(self._client)
        return self._own_reader

    @contextlib.contextmanager
    def _for_keras(self, position: Position | None = None) -> Iterator[Any]:
        """Yield the `x` for one call of a loop of Keras's."""
        self._error = None
        try:
            yield self._for_keras_2() if IS_KERAS_2 else _Adapter(self, position)
        except Exception:
            if self._error is None:
                raise
            # TensorFlow wraps the data set's error in one of its own, and Keras drops its cause.
            raise self._error from self._cause
        finally:
            self.end_passes()

    @contextlib.contextmanager
    def _leaving(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.disconnect()

    def _note_an_epoch(self) -> None:
        self.note(EPOCH_END + EPOCH_BEGIN if self.request.hooks else EPOCH_BEGIN)

    def _for_keras_2(self) -> Any:
        """Return a `tf.data.Dataset`, which notes the hooks' calls as Keras 2 would make them."""
        import tensorflow as tf

        def batches(stacked: bool) -> Iterator[Any]:
            self._note_an_epoch()
            return self.batches(stacked=stacked)

        dataset = self.tf_dataset(batches)
        if self.count is not None:
            # Keras begins a `Sequence` anew in each epoch, and goes on in a `tf.data.Dataset`.
            length = self.count if self._client.signature else self.request.steps or self.count
            length = min(length, self.count)
            dataset = dataset.take(length).apply(tf.data.experimental.assert_cardinality(length))
        return dataset.prefetch(1)

    def _stacked(self, chunk: Any) -> Any:
        chunk = self.prepared_chunk(chunk).part(0, chunk.count)
        return nest.with_leaves(chunk.layout, chunk.leaves)

    def _prepared(self, batch: Any, row_axes: int = 1) -> Any:
        if self._class_weight is not None:
            x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
            if weight is not None or not hasattr(y, "ndim"):
                raise ValueError(
                    "`class_weight` needs batches of (x, y), with one array as y. Have the data "
                    "set give (x, y, sample_weight) instead."
                )
            batch = x, y, weights_of(y, self._class_weight, keras.backend.floatx(), row_axes)
        if IS_KERAS_2 and not self._client.signature:
            batch = nest.map_leaves(_as_floatx, batch)
        if BACKEND == "tensorflow":
            return nest.map_leaves(_sparse_for_tensorflow, batch, lists_as=tuple)
        if BACKEND == "torch":
            return batch if self.is_torch else _with_lists(batch)
        is_repacked = self.is_torch and KERAS_VERSION < (3, 16) and isinstance(batch, list)
        return tuple(batch) if is_repacked else batch

    def _signature_of(self, first: list[Any]) -> Any:
        import tensorflow as tf

        if self._client.signature:
            signature = pickle.loads(self._client.signature)
            if self._class_weight is not None:
                weights = tf.TensorSpec([None] * first[0][2].ndim, keras.backend.floatx())
                signature = *signature[:2], weights
            return tf.nest.pack_sequence_as(first[0], tf.nest.flatten(signature))
        if IS_KERAS_2:
            return tf.nest.map_structure(
                lambda leaf: tf.type_spec_from_value(leaf)._with_tensor_ranks_only(), first[0]
            )
        # Keras's `Optional` for a None would have to be made anew in each batch.
        return nest.map_leaves(
            lambda spec: tf.type_spec_from_value(None) if type(spec) is tf.OptionalSpec else spec,
            data_adapter_utils.get_tensor_spec(first),
        )


if not IS_KERAS_2:

    class _Adapter(GeneratorDataAdapter):
        """Lets Keras count steps, call hooks and draw random numbers as it always does."""

        def __init__(self, stream: StreamBatches, position: Position | None) -> None:
            self._stream, self._position = stream, position
            #: Keras looks at a batch to build the model, and then calls `on_epoch_end`.
            self._is_peeking = True
            self._has_paused = position is not None and bool(stream.request.hooks)

        def generator(self, stacked: bool = False) -> Iterator[Any]:
            """Yield a pass lazily, since Keras makes iterators that it never reads."""
            # With `steps`, Keras begins a pass when the last one ends, not when an epoch does.
            number = self._position.epoch if self._position and not self._stream.steps else None
            yield from self._stream.batches(number, is_peek=self._is_peeking, stacked=stacked)

        def get_tf_dataset(self) -> Any:
            return self._stream.tf_dataset(self.generator).prefetch(1)

        def get_torch_dataloader(self) -> Any:
            if not self._stream.is_torch:
                return super().get_torch_dataloader()
            return torch_loader(self.generator(), sys.modules["torch"].as_tensor)

        @property
        def num_batches(self) -> int | None:
            return self._stream.count

        def on_epoch_begin(self) -> None:
            # Only in training with `steps` does Keras go on with an iterator that it already has.
            if not (self._position and self._stream.steps):
                self._stream.end_passes()
            self._note(EPOCH_BEGIN)

        def on_epoch_end(self) -> None:
            if self._is_peeking:
                self._stream.end_passes()
            self._note(EPOCH_END)
            self._is_peeking = False

        def _note(self, hook: str) -> None:
            if not (self._is_peeking and self._has_paused):
                self._stream.note(hook)


def _with_lists(batch: Any) -> Any:
    """Turn plain tuples into lists, as does the `DataLoader` that Keras puts around a data set."""
    if not isinstance(batch, Mapping | tuple | list):
        return batch
    items = [*map(_with_lists, batch.values() if isinstance(batch, Mapping) else batch)]
    return items if type(batch) is tuple else nest.like(batch, items)


def _as_floatx(leaf: Any) -> Any:
    is_float = isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"
    return leaf.astype(keras.backend.floatx(), copy=False) if is_float else leaf


def _as_tensor(leaf: Any) -> Any:
    import tensorflow as tf

    return tf.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf


def _sparse_for_tensorflow(leaf: Any) -> Any:
    if not hasattr(leaf, "tocoo"):
        return leaf
    import tensorflow as tf

    coo = leaf.tocoo()
    return tf.sparse.reorder(tf.SparseTensor(np.stack([coo.row, coo.col], 1), coo.data, coo.shape))
