"""Runs jobs on llama.cpp through its C interface, batched as its own server batches them."""

import llama_cpp as llama

from benchmarks.peers.worker import serve

KV_TYPES = {"f16": llama.GGML_TYPE_F16, "f32": llama.GGML_TYPE_F32, "q8_0": llama.GGML_TYPE_Q8_0}


def load(setup):
    settings = setup.settings
    params = llama.llama_context_default_params()
    params.n_threads = params.n_threads_batch = setup.threads
    params.n_seq_max = setup.sequences
    params.n_batch = max(setup.kv_tokens, settings["batch_tokens"])
    params.n_ubatch = settings["batch_tokens"]
    params.flash_attn_type = int(settings["flash_attention"])
    params.type_k = params.type_v = KV_TYPES[settings["kv_type"]]
    # In a unified cache, sequences share the prompt's cells. Otherwise each takes a copy.
    params.kv_unified = settings["unified_kv"]
    params.n_ctx = setup.kv_tokens if params.kv_unified else setup.sequences * setup.longest
    params.no_perf = True

    llama.llama_backend_init()
    path = f"{setup.model}/model.gguf".encode()
    weights = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
    context = weights and llama.llama_init_from_model(weights, params)
    if not context:
        raise SystemExit("llama.cpp refused this model or these settings")
    return Runner(context, llama.llama_batch_init(params.n_batch, 0, 1), setup).run


class Runner:
    def __init__(self, context, batch, setup):
        self.context = context
        self.memory = llama.llama_get_memory(context)
        self.batch = batch
        self.sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        for stage in (
            llama.llama_sampler_init_top_k(setup.top_k),
            llama.llama_sampler_init_temp(setup.temperature),
            llama.llama_sampler_init_dist(0),
        ):
            llama.llama_sampler_chain_add(self.sampler, stage)

    def run(self, job):
        llama.llama_memory_clear(self.memory, False)
        count, shared = len(job.prompts), job.shared_tokens
        if shared:
            self.decode([(0, 0, job.prompts[0][:shared])])
            for sequence in range(1, count):
                self.fork(0, sequence)
        rows = self.decode([(i, shared, prompt[shared:]) for i, prompt in enumerate(job.prompts)])

        # Sequence `i` is a candidate for prompt `i % count`.
        sequences = range(count * job.candidates)
        for sequence in sequences[count:]:
            self.fork(sequence % count, sequence)
        drawn = [[self.sample(rows[i % count])] for i in sequences]
        for step in range(job.new_tokens - 1):
            rows = self.decode(
                [(i, len(job.prompts[i % count]) + step, drawn[i][-1:]) for i in sequences]
            )
            for tokens, row in zip(drawn, rows, strict=True):
                tokens.append(self.sample(row))
        return drawn

    def decode(self, pieces):
        """Run (sequence, first position, tokens) pieces. Returns the row of each one's logits."""
        batch, row, last_rows = self.batch, 0, []
        for sequence, start, tokens in pieces:
            for position, token in enumerate(tokens, start):
                batch.token[row] = token
                batch.pos[row] = position
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = sequence
                batch.logits[row] = False
                row += 1
            batch.logits[row - 1] = True
            last_rows.append(row - 1)
        batch.n_tokens = row
        if status := llama.llama_decode(self.context, batch):
            raise SystemExit(f"llama_decode returned {status}")
        return last_rows

    def fork(self, source, target):
        llama.llama_memory_seq_cp(self.memory, source, target, -1, -1)

    def sample(self, row):
        return llama.llama_sampler_sample(self.sampler, self.context, row)


if __name__ == "__main__":
    serve(load)
