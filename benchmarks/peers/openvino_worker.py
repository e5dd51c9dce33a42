"""Runs jobs on OpenVINO GenAI."""

import numpy as np
import openvino as ov
import openvino_genai as genai

from benchmarks.peers.worker import serve

KV_BLOCK_TOKENS = 32


def load(setup):
    settings = setup.settings
    model = f"{setup.model}/{settings['weights']}"
    # Upper-case settings are the CPU plugin's own properties.
    properties = {name: value for name, value in settings.items() if name.isupper()}
    properties["INFERENCE_NUM_THREADS"] = setup.threads
    if settings.get("stateful"):
        pipeline = genai.LLMPipeline(model, "CPU", ATTENTION_BACKEND="SDPA", **properties)
        return lambda job: pipeline.generate(_tensor(job.prompts[0]), _sampling(setup, job)).tokens

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = settings.get("prefix_caching", True)
    scheduler.max_num_batched_tokens = settings["batch_tokens"]
    scheduler.num_kv_blocks = 2 * setup.kv_tokens // KV_BLOCK_TOKENS + 64
    pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)

    def generate(job, prompts):
        results = pipeline.generate(
            [_tensor(p) for p in prompts], [_sampling(setup, job)] * len(prompts)
        )
        return [tokens for result in results for tokens in result.m_generation_ids]

    def run(job):
        if not job.shared_tokens:
            return generate(job, job.prompts)
        # One prompt goes ahead, so that the rest find the shared text in the cache.
        return generate(job, job.prompts[:1]) + generate(job, job.prompts[1:])

    return run


def _tensor(prompt):
    return ov.Tensor(np.array([prompt], dtype=np.int64))


def _sampling(setup, job):
    return genai.GenerationConfig(
        max_new_tokens=job.new_tokens,
        ignore_eos=True,
        do_sample=True,
        temperature=setup.temperature,
        top_k=setup.top_k,
        num_return_sequences=job.candidates,
    )


if __name__ == "__main__":
    serve(load)
