"""The scheduler and the input builder, driving a device whose numbers are hashes.

A token's state after a layer is a hash of all that it attended to. So a sampled token is that of a pass without
a cache only if every slot that it read held the right thing.
"""

from functools import cache

from msa_core.engine.inputs import InputBuilder
from msa_core.engine.kv_cache_manager import CacheConfig, KVCacheManager
from msa_core.engine.scheduler import Scheduler, SchedulerConfig
from msa_core.engine.sequence import Prompt, Sequence, Status
from msa_core.engine.stats import Counters
from msa_core.engine.transfers import Copy, Fill, SwapOut
from msa_core.kv.block_keys import BlockKeys
from msa_core.kv.cache import slots_of
from msa_core.kv.keys import Chain
from msa_core.sampling.params import Stopping

BLOCKS, SIZE, DEPTH, ROUTERS = 12, 2, 3, (1, 2)
PREFIX, GAP, MAX_CHUNKS, STOP, VOCABULARY = (7, 7, 7), 4, 3, 0, 10


def memory_of(bank, passage, layer):
    """Passage n has n chunks at the first router layer, and one fewer at the second."""
    chunks = range(passage - layer + 1 if layer in ROUTERS else 0)
    return [hash((*bank.encode(), passage, layer, chunk)) for chunk in chunks]  # A string's hash differs by run.


@cache
def states(bank, passage, tokens):
    """Without a cache: the last token's input to each layer, which stands for its KV there, and its output."""
    index = len(tokens) - 1
    own = [hash((tokens[-1], index + GAP * (index >= len(PREFIX))))]
    for layer in range(DEPTH):
        memory = memory_of(bank, passage, layer) if index >= len(PREFIX) else []
        earlier = [states(bank, passage, tokens[:end])[layer] for end in range(1, len(tokens))]
        own.append(hash((*memory, *earlier, own[-1])))
    return own


def token_after(state):
    return (STOP, *[1, 2] * 5)[state % 11]


class Device:
    def __init__(self):
        self.kv, self.states, self.tables, self.swapped, self.last_tokens = {}, {}, {}, {}, {}

    def transfer(self, transfer):
        def slots(blocks):
            return [block * SIZE + offset for block in blocks for offset in range(SIZE)]

        def read(blocks):
            return [[self.kv.get((layer, slot)) for layer in range(DEPTH)] for slot in slots(blocks)]

        def write(blocks, rows):
            for slot, row in zip(slots(blocks), rows, strict=True):
                self.kv |= {(layer, slot): value for layer, value in enumerate(row)}

        if isinstance(transfer, Fill):
            places = slots(transfer.blocks)
            self.kv |= {(transfer.layer, places[index]): value for index, value in enumerate(transfer.kv)}
        elif isinstance(transfer, Copy):
            write(transfer.targets, read(transfer.sources))
            pairs = zip(slots(transfer.sources), slots(transfer.targets), strict=True)
            self.states |= {target: self.states.get(source) for source, target in pairs}
        elif isinstance(transfer, SwapOut):
            self.swapped[transfer.owner] = [read([block]) for block in transfer.blocks]
        else:
            saved = self.swapped.pop(transfer.owner)
            write(transfer.blocks, [row for place in transfer.places for row in saved[place]])

    def forward(self, inputs):
        """Returns the states that tokens are sampled from."""
        batch, edges = (type(part)(*(array.tolist() for array in part)) for part in (inputs.layers, inputs.edges))
        self.tables.update(zip(edges.table_places, edges.table_values, strict=True))
        token_ids = [self.last_tokens[id - VOCABULARY] if id >= VOCABULARY else id for id in edges.token_ids]
        hidden = [hash(pair) for pair in zip(token_ids, batch.positions, strict=False)]
        if inputs.first_layer:
            hidden = [self.states[row] for row in edges.state_reads]
        for layer in range(inputs.first_layer, inputs.stop_layer):
            self.kv |= {(layer, slot): state for slot, state in zip(batch.slots, hidden, strict=False)}
            hidden = [state for run in range(len(batch.table_rows)) for state in self._attend(batch, layer, run)]
        self.states.update(zip(edges.state_writes, hidden, strict=False))
        sampled = [hidden[token] for token in edges.sampled_tokens]
        self.last_tokens.update(zip(edges.sampled_rows, map(token_after, sampled), strict=True))
        return sampled

    def _attend(self, batch, layer, run):
        def at(place):
            return self.kv[layer, self.tables[batch.table_rows[run] * BLOCKS + place // SIZE] * SIZE + place % SIZE]

        length, queries = batch.token_lengths[run], batch.query_starts[run + 1] - batch.query_starts[run]
        memory = [at(place) for place in range(batch.memory_lengths[layer][run])]
        tokens = [at(batch.token_starts[run] + index) for index in range(length)]
        return [hash((*memory, *tokens[:end])) for end in range(length - queries + 1, length + 1) if length]


class Simulation:
    """Plays the engine, the shards and, for `remote` sequences, the prefill node."""

    def __init__(self, swap_blocks=0, max_sequences=8, graphs=False, **config):
        self.counters = Counters()
        cache_config = CacheConfig(BLOCKS, SIZE, DEPTH, max_sequences, swap_blocks)
        self.kv = KVCacheManager(cache_config, self.counters)
        self.pool = self.kv.pool
        self.scheduler = Scheduler(self.kv, SchedulerConfig(**config), self.counters)
        self.device, self.builder = Device(), InputBuilder(cache_config, VOCABULARY)
        self.live, self.in_flight, self.graphs = {}, [], graphs

    def new(self, prompt, room, passage=1, given=False, bank="", appended=(), session=None, **fields):
        tokens, chain = [*PREFIX, *prompt], Chain(bank)
        chain.extend(PREFIX, 0)
        chain.extend(prompt, len(PREFIX) + GAP)
        sequence = Sequence(
            prompt=Prompt(len(tokens), len(PREFIX), GAP, session=session),
            tokens=[*tokens, *appended],
            max_length=len(tokens) + room,
            stopping=Stopping(room, frozenset([STOP])),
            keys=BlockKeys(chain, len(PREFIX), GAP, ROUTERS[0]),
            memory_slots=MAX_CHUNKS,
            halts=ROUTERS[:1] if given else ROUTERS,
            **fields,
        )
        if given:
            sequence.keys.select({ROUTERS[0]: [passage]})
        return sequence, (bank, passage)

    def add(self, *arguments, **fields):
        sequence, about = self.new(*arguments, **fields)
        self.scheduler.add(sequence)
        self.live[sequence] = about
        self.scheduler.admit()
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.live[sequence]
        self.scheduler.admit()

    def among(self, *statuses):
        return [sequence for sequence in self.live if sequence.status in statuses]

    def supply(self, sequence, with_token=True):
        """Gives it the KV or the memory that it waits for."""
        bank, passage = self.live[sequence]
        if sequence.status is Status.ROUTING:
            last = len(sequence.halts_ahead) == 1
            for layer in (n for n in ROUTERS if n == sequence.halts_ahead[0] or (last and n > sequence.halts_ahead[0])):
                memory = memory_of(bank, passage, layer)
                self.scheduler.take_memory(sequence, layer, len(memory), memory)
            if last:
                sequence.keys.select({ROUTERS[0]: [passage]})
            self.scheduler.resume(sequence)
            return
        tokens = tuple(sequence.tokens[: sequence.remote_tokens])
        table, lengths = sequence.blocks, []
        self._carry_out_transfers()
        pinned = self.kv.pin(sequence)
        for layer, held in enumerate(self.scheduler.held_tokens(sequence)):
            assert held < len(tokens)
            memory = memory_of(bank, passage, layer)
            lacked = [states(bank, passage, tokens[:end])[layer] for end in range(held + 1, len(tokens) + 1)]
            places = [*slots_of(table.memory_blocks, SIZE, 0, len(memory))]
            places += [*slots_of(table.token_blocks, SIZE, held, len(tokens))]
            assert {place // SIZE for place in places} <= set(pinned)
            self.device.kv |= {(layer, int(place)): kv for place, kv in zip(places, memory + lacked, strict=True)}
            lengths.append(len(memory))
        self.kv.unpin(pinned)
        sequence.keys.select({ROUTERS[0]: [passage]})
        with_token &= not sequence.has_output
        self.scheduler.arrived(sequence, lengths, with_token)
        if with_token:
            sequence.append(token_after(states(bank, passage, tokens)[-1]))

    def launch(self, draft=(), now=0.0):
        """Launches a step, and only then finishes the one before, as an engine on a GPU does."""
        if any(run.draft for run, _ in self.in_flight):
            self.finish()
        self.scheduler.admit(preempting=True)
        batches = self.scheduler.schedule(now)
        runs = [run for batch in batches for run in batch.runs]
        answers = [run for run in runs if run.completes and run.sequence.status is Status.DECODING]
        budget = self.scheduler.step_tokens - sum(run.count for run in runs)
        self.scheduler.speculate(answers, [list(draft)] * len(answers), budget)
        self._carry_out_transfers()
        launched = [entry for batch in batches for entry in self._launch(batch)]
        self.finish()
        self.in_flight = launched
        return runs

    def finish(self):
        for run, sampled in self.in_flight:
            sequence = run.sequence
            if run.void:
                continue
            for accepted, state in enumerate(sampled):
                assert state == states(*self.live[sequence], tuple(sequence.tokens))[-1]
                if sequence.append(token_after(state)) or run.draft[accepted:][:1] != [token_after(state)]:
                    break
            self.scheduler.sampled(run, accepted)
        self.in_flight = []

    def step(self, now=0.0):
        for sequence in self.among(Status.RECEIVING, Status.ROUTING):
            self.supply(sequence)
        runs = self.launch(now=now)
        self.finish()
        return runs

    def _carry_out_transfers(self):
        transfers, self.kv.transfers = self.kv.transfers, []
        for transfer in transfers:
            self.device.transfer(transfer)

    def _launch(self, batch):
        decoding = all(run.sequence.status is Status.DECODING for run in batch.runs)
        tokens = sum(run.count + len(run.draft) for run in batch.runs)
        inputs = self.builder.build(batch.layers, batch.runs, graph_size=(tokens + 2) * (decoding and self.graphs))
        written = {slot // SIZE for slot in inputs.layers.slots.tolist() if slot >= 0}
        assert all(self.pool.references(block) == 1 for block in written)
        assert not any(key.lower_layers == 0 for block in written for key in self.pool._keys.get(block, ()))
        sampled = iter(self.device.forward(inputs))
        sampling = [run for run in batch.runs if run.completes and batch.layers.stop == DEPTH]
        for run in batch.runs:
            self.scheduler.advance(run)
        return [(run, [next(sampled) for _ in range(1 + len(run.draft))]) for run in sampling]
