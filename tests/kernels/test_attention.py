import math

import pytest
import torch

from tests.kernels.support import FLOATS, assert_close, strided
from tshard.kernels import attention


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "lay"), [((2, 3, 7, 16), torch.clone), ((1, 2, 3, 131), strided)]
)
def test_merging_weighs_each_result_by_its_share_of_the_scores(device, dtype, shape, lay):
    results = torch.randn(2, *shape, device=device).to(dtype)
    lse = 30 * torch.randn(2, *shape[:-1], device=device)
    lse[0, 0, 0, :2], lse[1, 0, 0, 1:3] = -math.inf, -math.inf  # The second row sees no key at all.
    shares = lse.double().softmax(0).nan_to_num().unsqueeze(-1)
    expected = (results.double() * shares).sum(0)
    results[lse == -math.inf] = math.nan
    found = attention.merge(lay(results[0].float()), lay(lse[0]), lay(results[1]), lay(lse[1]))
    assert_close(found[0], expected, slack=4)
    assert_close(found[1], lse.double().logsumexp(0))
