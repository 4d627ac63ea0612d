import pytest
import torch

from kit import cache, hashing


def test_cache_path_depends_on_package_source_and_not_on_its_location(tmp_path, monkeypatch):
    def get_path(directory_name, source):
        (tmp_path / directory_name / "hooks").mkdir(parents=True)
        (tmp_path / directory_name / "hooks" / "module.py").write_text(source)
        monkeypatch.setattr(hashing, "__file__", str(tmp_path / directory_name / "hashing.py"))
        return cache.get_cache_path("arrays", "key")

    monkeypatch.setattr(hashing, "hash_package", hashing.hash_package.__wrapped__)
    assert get_path("first", "x = 1") == get_path("second", "x = 1") != get_path("third", "x = 2")


def test_hash_tensors_covers_shape_and_dtype():
    zeros = torch.zeros(4)
    assert len({hashing.hash_tensors([tensor]) for tensor in (zeros, zeros.view(2, 2), zeros.int())}) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_accelerator_hash_equals_host_hash_after_each_change(dtype):
    weight = torch.randn(4, 2049, generator=torch.Generator().manual_seed(0)).to(dtype)
    nudged = weight.clone()
    nudged[-1, -1] += 1
    variants = [weight, nudged, -weight, weight.flip(0), weight.flip(1), weight[0, 0], weight[:0]]
    assert list(map(hashing._hash_on_accelerator, variants)) == list(map(hashing._hash_on_host, variants))
