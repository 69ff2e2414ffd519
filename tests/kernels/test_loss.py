import pytest
import torch
import torch.nn.functional as F

from tshard.kernels import loss


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("classes", [7, 300, 4100])
@pytest.mark.parametrize("scoring", [loss.Scoring(), loss.Scoring(0.5, 3.0, 0.9, 0.0)])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_piece_becomes_its_loss_and_its_gradient(device, dtype, classes, scoring, ranks):
    smoothing = 1 - scoring.on_target
    scoring = scoring._replace(on_each=smoothing / classes)
    logits = (3 * torch.randn(5, classes, device=device)).to(dtype)
    target, weights = torch.randint(classes, (5,), device=device), torch.rand(5, device=device)
    wide = logits.float().clone().requires_grad_()
    scores = wide * scoring.scale
    scores = scores if scoring.cap is None else scoring.cap * scores.tanh()
    expected = F.cross_entropy(scores, target, reduction="none", label_smoothing=smoothing)
    (expected * weights).sum().backward()

    if ranks == 1:
        stats = loss.cross_entropy_(logits, target, scoring, weights)
    else:  # The parts are strided views, and each lacks some targets.
        parts, half = logits.chunk(2, 1), -(-classes // 2)
        columns = [target.where(target < half, -1), (target - half).clamp(min=-1)]
        own = torch.stack([*map(loss.cross_entropy_, parts, columns, [scoring] * 2)])
        stats = torch.cat([own[:, :1].logsumexp(0), own[:, 1:].sum(0)])
        for part, column in zip(parts, columns, strict=True):
            loss.cross_entropy_(part, column, scoring, weights, stats[0])
    found = stats[0] - scoring.on_target * stats[1] - scoring.on_each * stats[2]
    torch.testing.assert_close(found, expected.detach(), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(logits, wide.grad.to(dtype), rtol=2e-2, atol=1e-5)
