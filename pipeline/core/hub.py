"""Files from the Hugging Face Hub."""


def cached_file(repository: str, name: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repository, name)
    return path if isinstance(path, str) else None


def hub_file(repository: str, name: str) -> str:
    """The path of a file in the Hub's cache. A cached file is used without a request, so that no network is needed."""
    from huggingface_hub import hf_hub_download

    return cached_file(repository, name) or hf_hub_download(repository, name)
