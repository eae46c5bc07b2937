import pytest
import torch
from gymnasium import spaces

import workbench as wb


@pytest.mark.parametrize("members", [None, 2])
def test_layer_norm_makes_an_mlp_invariant_to_the_scale_of_a_hidden_layer(members):
    torch.manual_seed(0)
    network, x = wb.MLP(3, (16,), 2, activation="elu", members=members, layer_norm=True), torch.randn(5, 3)
    expected = network(x)
    with torch.no_grad():
        network.weight0 *= 10
        network.bias0 *= 10
    torch.testing.assert_close(network(x), expected, atol=1e-3, rtol=0)


def test_layer_norm_makes_an_image_encoder_invariant_to_brightness():
    torch.manual_seed(0)
    encoder, x = wb.Encoder(spaces.Box(0, 1, (8, 8, 3)), layer_norm=True), torch.rand(2, 8, 8, 3)
    assert encoder(x).std() > 0.1
    torch.testing.assert_close(encoder(5 * x), encoder(x), atol=1e-3, rtol=0)
