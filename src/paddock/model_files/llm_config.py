"""One entry of Ray Serve's `llm_configs`."""

from paddock.model_files.document import Node
from paddock.model_files.draft import Draft
from paddock.model_files.scaling import Workers, read_accelerator, read_deployment_config, set_total


def read_llm_config(root: Node) -> Draft:
    draft = Draft(root)
    loading, engine = root["model_loading_config"], root["engine_kwargs"]
    source = loading["model_source"] or loading["model_id"]
    if not isinstance(source.value, str) or "://" in source.value:
        source.ignore("Paddock reads a Hub id or a folder")
        draft.set("model_repo", None, source)  # which only --model-repo can now fill
    else:
        draft.copy("model_repo", source)
    draft.copy("model_name", loading["model_id"])
    draft.copy("revision", engine["revision"])
    draft.copy("max_context", engine["max_model_len"])
    read_deployment_config(root["deployment_config"], draft)
    _read_resources(root, draft)
    return draft


def _read_resources(root: Node, draft: Draft) -> None:
    draft.copy("resources.accelerator_type", root["accelerator_type"])
    if bundles := root["placement_group_config"]["bundles"].items():
        for field, name in (("gpus", "GPU"), ("cpus", "CPU")):
            total = sum(bundle[name].read(float, 0) for bundle in bundles)
            draft.set(f"resources.{field}", total, bundles[0][name])
        return
    engine, bundle = root["engine_kwargs"], root["resources_per_bundle"]
    workers = engine["tensor_parallel_size"].read(Workers, 1)
    workers *= engine["pipeline_parallel_size"].read(Workers, 1)
    on_cpu = root["use_cpu"].read(bool, False)
    set_total(draft, "gpus", bundle["GPU"], workers, default=0 if bundle or on_cpu else 1)
    set_total(draft, "cpus", bundle["CPU"], workers, default=None)
    read_accelerator(bundle, draft)
