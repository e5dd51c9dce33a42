"""The KServe runtime: replicas are the pods of InferenceServices."""
