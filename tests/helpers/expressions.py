"""Expressions that cover torch's operations which the compiler takes."""

# Functions of rows x and y of width 12, a vector v of 12, and a matrix w of 12 by 12.
ELEMENTWISE = """
x + y; x.add(y, alpha=2); x - 3; 2 - x; x * v; x / (y.abs() + 1); 3 / (x * x + 1); -x
x.addcmul(y, v, value=2); x.addcdiv(y, v.exp()); x.lerp(y, 0.3); x.lerp(y, v); x.abs(); x.sign() * y
x.maximum(y); x.minimum(v); torch.max(x, y); x.square(); x ** 3; (x * x + 1) ** -0.5; 2 ** x
(x * x + 1) ** y; (x * x + 1) ** 1.7; (x * x + 1).rsqrt(); (x * x + 1).sqrt(); x.exp(); x.exp2()
x.expm1(); (x * x + 1).log(); (x * x + 1).log2(); (x * x + 1).log10(); (x * x).log1p()
x.sigmoid().logit(); x.sigmoid().logit(0.3); x.logaddexp(y); x.sin(); x.cos(); x.tan(); x.atan()
(x / 9).asin(); (x / 9).acos(); x.sinh(); x.cosh(); x.asinh(); (x / 9).atanh(); x.erf(); x.tanh()
x.floor() * y; x.ceil() * y; x.round() * y; x.trunc() * y; x.frac(); x.div(2, rounding_mode='trunc')
x.clamp(-1, 1); x.clamp(min=0); x.clamp_max(1); x.clamp(min=y - 0.01); x.where(x > y, v)
torch.where((x > 0) & (y <= 0) | ~(x != 1), x, 0.5); x * ((x >= 0) ^ (y < 0)); x * (y == 0).to(x)
x.clamp(min=y); x.clamp_max(y); x.clamp(y, y + 1); x.clamp(y, y - 1); x.clamp(0, 0); x.fmin(y)
x.clamp(y.detach(), y.detach().abs())
x.masked_fill(y > 0, 2); x * y.bool(); x.nan_to_num(0, 1, -1); x * x.isfinite()
x % 0.75; x % (y.abs() + 1); x.fmod(-0.75); (x // 0.75).detach() * y; x.fmax(y)
x.fmin(v); x.copysign(y); x.copysign(-1); x.heaviside(y).detach() * y; x.hypot(v); x.atan2(v)
v.atan2(x); (x * x + 2).acosh(); x.sinc(); x.nan_to_num(); (x * 1).index_put_((x < 0,), v[0])
x.relu(); F.relu6(x * 3); F.leaky_relu(x, 0.2); F.prelu(x, v); F.elu(x, 0.7);
F.selu(x); F.celu(x, 2)
F.softplus(x * 20); F.softplus(x, 2, 3); F.softsign(x); F.silu(x); F.mish(x); F.gelu(x); F.glu(x)
F.gelu(x, approximate='tanh'); F.hardtanh(x); F.hardswish(x * 3)
F.hardsigmoid(x * 3).detach() * y
F.hardshrink(x); F.softshrink(x); F.tanhshrink(x); F.logsigmoid(x * 30); F.threshold(x, 0.5, 2)
x.detach() * x; x + (x.round() - x).detach(); torch.no_grad()(lambda: x[:, :6] * 2)() * x[:, 6:]
torch.zeros_like(x) + y; torch.full_like(x, 2) * x; x.new_ones(12) * x; x * v[3]; x * y[:, 2:3]
(x + 1).mul_(y).add_(v).sigmoid_(); x.clone().copy_(y); (x * 1).unsqueeze_(1).relu_()
"""


ROWS = """
x @ w; x @ w.t(); F.linear(x, w, v); torch.addmm(y, x, w, beta=0.5, alpha=2); (w @ x.t()).t(); x @ v
x[:, :5] @ w[2:7, 3:]; torch.cat([x[:, 7:], y[:, :7]], 1) @ w; torch.einsum('bi,oi->bo', x, w)
F.linear(x[:, None], w)[:, 0]; x.view(-1, 3, 4) @ w[:4, :5]; (x @ w).view(-1, 3, 4).unbind(1)[2]
torch.einsum('bhi,hio->bho', x.view(-1, 3, 4), w[:, :5].view(3, 4, 5)); torch.stack([x, y]).sum(0)
x.sum(1); x.mean(-1, keepdim=True) * y; x.var(1); x.std(1, correction=0); sum(torch.var_mean(x, 1))
x.norm(dim=1); x.norm(1, 1); F.normalize(x * (y[:, :1] > 0))
F.layer_norm(x, (12,), v, w[0]); F.layer_norm(x.view(-1, 3, 4), (4,)); F.rms_norm(x, (12,), v, 1e-5)
F.group_norm(x, 3, v, w[1]); F.batch_norm(x, v.detach(), v.detach().exp(), w[0], w[1])
x.roll(5, 1) * y; x.flip(1); x[:, :4].repeat(1, 3) * y; F.pad(x[:, 2:], (1, 1), value=2) * y
x + torch.ones_like(v.expand(len(x), 12)); torch.stack([x.repeat(1, 3), y.repeat(1, 3)], 1).mean(1)
x[:, ::2] * y[:, 1::2]; torch.stack(x.split([6, 6], 1), 2); torch.cat([x.new_ones(len(x), 2), x], 1)
"""


def expressions(text):
    return [part.strip() for part in text.replace("\n", ";").split(";") if part.strip()]
