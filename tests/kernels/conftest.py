import pytest

from shardwise.kernels import library


@pytest.fixture(params=["avx512", "avx2", "baseline", "off"], scope="module")
def variant(request):
    if request.param != "off" and request.param not in library.usable_variants():
        pytest.skip("this build is absent, or this CPU cannot run it")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWISE_KERNELS", request.param)
        library.variant.cache_clear()
        yield request.param
    library.variant.cache_clear()
