"""Files from the Hugging Face Hub."""


def hub_file(repository: str, name: str) -> str:
    """The path of a file in the Hub's cache. A cached file is used without a request, so that no network is needed."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, name)
    return cached if isinstance(cached, str) else hf_hub_download(repository, name)
