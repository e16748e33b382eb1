"""The faster operations compute what PyTorch's do."""

import pytest
import torch

from tbps.models import kernels


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    ones = torch.ones(1001, 399, requires_grad=True)
    dropped = kernels.dropout(ones, 0.1)
    assert (dropped == 0).float().mean().item() == pytest.approx(0.1, abs=0.002)
    assert dropped.mean().item() == pytest.approx(1, abs=0.003)
    assert torch.equal(torch.autograd.grad(dropped.sum(), ones)[0], dropped)


def test_attention_by_products_matches_the_fused_kernel():
    torch.manual_seed(0)
    inputs, mask = torch.randn(3, 2, 4, 9, 16).bfloat16(), torch.ones(9, 9, dtype=torch.bool).tril()
    expected = kernels.attention(*inputs.float(), mask)
    torch.testing.assert_close(kernels.attention(*inputs.requires_grad_(), mask).float(), expected, rtol=0, atol=0.03)


def test_siglips_activation_is_its_own_in_fp32_and_within_rounding_in_bf16():
    values = torch.linspace(-8, 8, 4001).bfloat16()
    expected = torch.nn.functional.gelu(values.float(), approximate="tanh")
    assert torch.equal(kernels.TanhGelu()(values.float()), expected)
    torch.testing.assert_close(kernels.TanhGelu()(values).float(), expected, rtol=2**-8, atol=0.0005)
