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


# The rest are functions of the operands in ``helpers/rules.py``. A tuple checks several results.
REDUCTIONS = """
x.softmax(-1), x.log_softmax(1), a.softmax(1); e.softmax(1), e.log_softmax(1).exp(); n.softmax(1)
e.logsumexp(1), a.logsumexp((1, -1), True); n.logsumexp(1), n.log_softmax(1); i.logsumexp(1) > 3
a.mT.softmax(-1).view(-1, 12)
x.cumsum(1), a.cumsum(-2), m.cumsum(1), i.cumsum(1, dtype=torch.int32)
x.cumprod(1), j.cumprod(1); x.logcumsumexp(1); e.logcumsumexp(1).exp().detach() * x; n.cumsum(1)
x.prod(1), a.prod(-2, True), i.prod(1), m.prod(1)
n.nansum(1), x.count_nonzero(1), i.count_nonzero(1)
i.sum(1, dtype=torch.int16), m.sum(-1), u.sum(1), i.mean(1, dtype=x.dtype), a.mean((1, 2))
x.norm(3, 1), x.norm(0.5, 1), x.norm(0, 1), (x.abs() + 1).norm(-2, 1); (x * m[:, :1]).norm(3, 1)
x.norm(torch.inf, 1), a.norm(-torch.inf, (1, 2), True), torch.linalg.norm(a, dim=(1, 2))
torch.linalg.matrix_norm(a, 1), torch.linalg.matrix_norm(a, torch.inf); F.pairwise_distance(x, y)
torch.cdist(a, a), torch.cdist(a, w[:, :4], 1); torch.cdist(r.view(-1, 26, 5), w[:, :5])
F.cosine_similarity(x, y), F.cosine_similarity(a, a[:, :1], -1); F.cosine_similarity(x * 1e-9, y)
x * v[0].sum(0), x * v[0].softmax(-1), x * v[1].cumsum(0), x * v[2].max(0)[0], x * v[3].argmax()
"""

SELECTIONS = """
x.amax(1), a.amin((1, -1), True), x.aminmax(dim=1)[0].detach()
x * v.max(), x * w.min(), x * w.argmax()
x.max(1), a.min(-2, True); e.max(-1), e.min(1)[1]; n.max(1), n.min(1), n.amax(1), n.amin(1)
i.max(1), u.min(1), m.max(1), m.amin(1), i.argmin(1), u.argmin(1, True), n.argmax(1), n.argmin(1)
m.any(1), m.all(1), x.any(-1, True), u.all(1), a.all((1, 2)), m.any(()), n.all(1)
x.cummax(1), a.cummin(1); n.cummax(1), i.cummin(1), m.cummax(1); x.sort(), a.sort(1, True)
n.sort(), n.sort(descending=True), e.argsort(), i.sort(), u.sort(stable=True), m.sort()
d.topk(3), d.topk(1, largest=False), d.view(-1, 3, 4).topk(2, 1)
r.topk(4), r.topk(2, largest=False)
n.topk(5)[0], n.repeat(1, 8).topk(3)[0]
n.repeat(1, 8).topk(3, largest=False)[0], e.topk(12)[0].detach()
d.kthvalue(4), x.median(1), a.median(1, True); n.median(1); torch.isin(i, k[:, :0].new_ones(2))
torch.searchsorted(x.sort()[0], y), torch.searchsorted(x.sort()[0], x, right=True)
torch.bucketize(n, v.sort()[0])
torch.bucketize(i, torch.tensor([-1, 1]), out_int32=True, right=True)
"""

LOOKUPS = """
x.gather(1, k), a.gather(-2, j[:, None, :2] - 1 - (j[:, None, :2] > 3).long()), m.gather(1, k)
F.embedding(k, w), F.embedding(k, w, 3), w[k], w[k - 12], w[:, k[:, 0]].t(), w[k, p], v[k.int()]
x[:, [3, 3, -1]], a[:, [0, 2], [1, 1]], g[:, [1, 0], :, [2, 3]].transpose(0, 1), v.take(k)
x.index_select(1, torch.tensor([4, 0])), torch.take_along_dim(x, k, 1), F.one_hot(k, 12)
x[rows, k[:, 0]], x[rows[:, None], k], a[rows, :, j[:, 0] - 1], a[rows, k[:, 0] % 3]
g[rows, 1, k[:, 0] % 5, k[:, 1] % 6], x.t()[k.t(), rows].t(), g[rows[:, None], :, k % 5]
x.scatter(1, p, y[:, :4]), x.scatter(-1, k, 2.5)
x.scatter(1, k[:, :1], y[:, :1]), i.scatter(1, k[:, :1], 7)
x.scatter_add(1, k, y[:, :4]), i.scatter_add(1, k, j)
m.scatter(1, k, True), n.scatter(1, p, x.detach())
x.scatter_reduce(1, k, y[:, :4], 'amax')
x.scatter_reduce(1, k, y[:, :4], 'amin', include_self=False)
x.scatter_reduce(1, k, y[:, :4], 'mean')
x.scatter_reduce(1, k, y[:, :4], 'sum', include_self=False)
a.index_add(1, torch.tensor([2, 2, 0]), a, alpha=2), a.index_copy(-1, torch.tensor([2]), a[..., :1])
x.index_fill(1, torch.tensor([2, -1]), 3), x.index_copy(1, torch.tensor([5, 1]), y[:, :2])
put(x, (rows, k[:, 0]), y[:, 0]), put(a, (rows, k[:, 0] % 3), y[:, :4])
put(x, (rows[:, None], p), 1)
put(a, (rows, slice(None), j[:, 0] - 1), v[:3]), put(x, (slice(None), [4, 1]), y[:, :2])
x.index_put((rows[:, None], k), y[:, :4], True), put(x, m, 0), put(a, m[:, :3], v[:4])
put(x, (slice(None), v > 0), 1), x.index_put((m,), v[0], True)
"""

LAYOUTS = """
F.pad(a, (1, -2, -1, 2), value=2), F.pad(i, (2, 0)), F.pad(m, (0, 1), value=1)
F.pad(g, (1, 2, 0, 1), 'reflect'), F.pad(g, (2, -1, 1, 1), 'replicate')
F.pad(a, (1, 2), 'circular')
a.roll((1, -5), (1, 2)), x.roll(12, 1), a.repeat(1, 2, 1), x.tile(2), x.repeat_interleave(3, 1)
x.unfold(1, 4, 2), a.unfold(-1, 2, 1).sum(-1), a.rot90(3, (1, 2)), a.flip(1, 2), a.tril(), a.triu(1)
F.pixel_shuffle(x.view(-1, 4, 1, 3), 2), F.pixel_unshuffle(g[:, :, :4], 2)
n.view(-1, 3, 4).tril(-1)
x[:, :3].diag_embed(), a.diag_embed(-1, 3, 1), a.diagonal(1, 1, 2), x @ v.diag(), x * w.diag()
x.slice_scatter(y[:, :3], 1, 2, 8, 2), a.select_scatter(y[:, :3], 2, 1)
a.diagonal_scatter(y[:, :3], 0, 1, 2), x @ torch.eye(12, 5, dtype=x.dtype), x @ torch.outer(v, v)
x * torch.arange(12), x * torch.arange(1, 4, 0.25), i + torch.arange(24, 0, -2)
torch.cat([i, m], 1), torch.cat([x, i, x[:, :0]], -1), torch.fill(x, 2).detach() + x
"""

IMAGES = """
F.conv2d(g, f, v[:4], 2, 1), F.conv2d(g, f[:, :1], None, 1, (2, 0), (2, 1), 2)
F.conv1d(a, w[:2, :6].view(2, 3, 2), padding='same'), F.conv3d(g[:, :, None], f[:, :, None])
F.conv_transpose2d(g, f.transpose(0, 1), v[:4], 2, 1, 1)
F.conv2d(torch.cat([g[:, :1], g[:, 1:] * 2], 1), f)
F.max_pool2d(g, 2), F.max_pool2d(g, 3, 2, 1, ceil_mode=True, return_indices=True)
F.max_pool1d(a, 2), F.max_pool1d(a, 2, 1, 1)
F.max_pool2d(g, 2, 1, dilation=2), F.max_pool1d(n[:, None], 3)
F.avg_pool2d(g, 2), F.avg_pool1d(a, 3, 1, 1)
F.avg_pool2d(g, 3, 2, 1, True), F.avg_pool3d(g[:, None], 2)
F.avg_pool2d(g, 3, 2, 1, True, False), F.avg_pool2d(g, 2, 3, 1, True)
F.avg_pool2d(g, 2, divisor_override=3)
F.adaptive_avg_pool2d(g, (2, 3)), F.adaptive_avg_pool2d(g, 1)
F.adaptive_max_pool2d(g, (1, 2), True)
F.interpolate(g, scale_factor=2), F.interpolate(a, size=2), F.unfold(g, (2, 3), 1, 1, 2)
F.interpolate(g, (7, 4), mode='bilinear'), F.interpolate(g, scale_factor=1.5, mode='bilinear')
F.interpolate(a, 7, mode='linear', align_corners=True), F.instance_norm(g, weight=v[:2])
F.grid_sample(g, d.view(-1, 2, 3, 2), align_corners=False)
F.grid_sample(g, d.view(-1, 2, 3, 2), padding_mode='border', align_corners=True)
"""

LAYERS = """
attend(g, g.flip(2), g * 2), attend(g, g, g, is_causal=True, scale=0.3)
attend(a, a, a, m[:, None, :3])
attend(g, g, g, m[:, None, None, :5] & m[:, None, 5:10, None])
attend(g, g[:, :1], g[:, 1:], enable_gqa=True)
F.bilinear(x[:, :3], y[:, :4], w[:5].view(5, 3, 4), v[:5]), F.mse_loss(x, y, reduction='none')
F.huber_loss(x, y, 'none', 0.5), F.smooth_l1_loss(x, y, reduction='none', beta=2)
F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction='none', pos_weight=v.detach())
F.cross_entropy(x, k[:, 0], v.detach(), ignore_index=3, reduction='none')
"""

LINEAR_ALGEBRA = """
q.inverse(), torch.linalg.solve(q, x[:, :4]), torch.linalg.solve(q, a, left=False)
torch.linalg.solve(w[:4, :4], a.mT), q.det(), torch.linalg.slogdet(q)
s.logdet(), q[:, :1, :1].inverse()
torch.linalg.cholesky(s + q.triu(1)), torch.linalg.cholesky(s + q.tril(-1), upper=True)
torch.cholesky_solve(a.mT, s - s.triu(1).detach()); torch.cholesky_solve(a.mT, s.triu(), True)
torch.cholesky_inverse(torch.linalg.cholesky(s))
torch.linalg.solve_triangular(s, a.mT, upper=False)
torch.linalg.solve_triangular(q, a, upper=True, left=False, unitriangular=True)
q.matrix_exp(), torch.linalg.matrix_power(q, 3); torch.linalg.cross(a, a.flip(2), dim=1)
torch.baddbmm(q, q, s, beta=0, alpha=2), x @ torch.addr(w, v, v), x * w.trace(), x * v.dot(v)
torch.linalg.multi_dot([x, w, w]), i[:, None] @ j[..., None]
torch.einsum('bij,bkj,bk->bi', a, a, x[:, :3])
"""

COMPLEX = """
z + c, z - x[:, :6], 2j - z, z.add(c, alpha=1j), -z
z * c, z * 2, z * i[:, :6], x * 1j, z * m[:, :6]
z / (c + 9), x[:, :6] / (c + 9), z / 2j, z / 3, (z + 9).reciprocal(), z.addcmul(c, c, value=2)
z @ cw, z @ cw.mH, z.conj() * c, z.conj().imag, z.real * z.imag, z.conj().conj(), z.conj_physical()
z.abs(), z.angle(), z.sgn(); z.exp(), z.expm1(), (z + 9).log(), (z + 9).sqrt(), (z + 9).rsqrt()
z.sin(), z.cos(), z.tanh(), z.sigmoid(), (z * 300 + 0.1).tanh().detach() * c; z.lerp(c, 0.3)
z ** 2, (z + 9) ** -2, (z + 9) ** 1.5, 2 ** z, (z + 9) ** c, (x.abs() + 1) ** 1j
z.sum(1), z.mean(1), z.cumsum(1), z.prod(1), z.norm(dim=1), z.norm(1, 1); z.var(1), z.std(1)
torch.cat([z, x, i], 1), torch.stack([z, c], 1), z.flip(1), z.roll(1, 1), F.pad(z, (1, 1))
z.where(m[:, :6], i[:, :6]), torch.where(m[:, :6], 1j, z), z.masked_fill(m[:, :6], 2)
z == c, z != 0
z.gather(1, k % 6), z.scatter_add(1, k % 6, c[:, :4])
z[rows, k[:, 0] % 6], z.scatter(1, k[:, :1] % 6, c[:, :1])
torch.complex(x, y), torch.polar(x.abs() + 1, y), x.to(z.dtype)
z.bool(), torch.full_like(z, 1j) * c
torch.view_as_complex(x.view(-1, 6, 2)) * z, torch.view_as_real(z), z.detach() * z, (z * 1).mul_(c)
put(z, (slice(None), slice(2)), x[:, :2]), z.clone().copy_(c.detach()) * z, z.clone().fill_(2j) * c
torch.fft.fft(z), torch.fft.ifft(z, 7, norm='ortho'), torch.fft.rfft(x)
torch.fft.irfft(z), torch.fft.irfft(z, 7)
torch.fft.irfft(torch.fft.rfft(r) * r[:, :66]), torch.fft.fft(x)
torch.fft.irfft2(torch.fft.rfft2(g) * 1j)
"""

INTEGERS = """
i + j, i * j - 2, i // j, i % j, i // -2
i % -2, i.fmod(j), i.div(j, rounding_mode='trunc'), -i, i.abs()
i ** 3, 2 ** j, i.clamp(-1, 2), i.maximum(j), i.sign(), i.where(m, j), i.masked_fill(m, 2.7), i * m
i & 3, ~i, i << 2, i >> 1, i == j, i > 0.5, i.logical_and(j), i.float().to(x.dtype) / j, i.int() + u
m + m, m * m, m & (i > 0), m ^ True, ~m, m * 2, m.masked_fill(i > 0, 2), m.maximum(i > 0), m.int()
(x * 3).long(), x.to(torch.int8), n.bool()
(x * 0 - 0.5).long().to(x.dtype).reciprocal().detach(), u // 2
x.round(decimals=1), x.xlogy(y.abs() + 1), x.xlogy(2), x.deg2rad(), x.signbit(), x.isclose(y)
n.isneginf(), n.isposinf(), m.xlogy(n), torch.special.xlog1py(i, n), i.nan_to_num()
"""

IN_PLACE = """
put(x, (slice(None), slice(2, 9, 3)), y[:, :3]), put(a, (..., 1), 0), put(i, (..., 0), x[:, 0])
(x * 1).copy_(y.detach()) * x, put(x, (..., slice(3)), y.detach()[:, :1])
(x * 1).fill_(v.detach()[0]) * y
(t := x * 2)[:, :6].mul_(3).sum(1, True) + t; (t := a * 2).mT.add_(v[:3]).mT * t
((t := x * 2).clone(), t.zero_() + y, t)
(t := q * 2).diagonal(0, 1, 2).exp_().sum(1)[:, None, None] * t
(x * 1).gt_(0).detach() * y, (i * 1).add_(m), (x * 1).cumsum_(1)
(a * 1).tril_(), (a * 1).transpose_(1, 2)
x.data * x, x.detach()[:, :6] * x[:, 6:], x.detach().sum(1, True) * x
x.detach() @ w, torch.cat([x, y], 1).detach()[:, 6:18] * x
torch.cat([x.detach()[:, :5], y[:, :7]], 1) @ w, x.detach().gather(1, k) * y[:, :4]
torch.zeros_like(x).add_(y)
(t := x * 2, torch.no_grad()(t.clamp_)(-1, 1), t * y)[2]
torch.no_grad()(lambda: (x * 2).add_(y).relu_())() * x
torch.empty_like(x).copy_(y), x.new_empty(x.shape).fill_(2) * y, (t := z * 2).real.mul_(2) * t
"""

SAMPLERS = """
x * torch.rand_like(x) + torch.randn_like(x); x * torch.randn(x.shape) + torch.rand(len(x), 1)
r * torch.randn(r.shape, dtype=r.dtype); a.mT * torch.rand_like(a.mT)
F.dropout(a.mT, 0.5), F.dropout1d(a)
x.sigmoid().bernoulli() * y, torch.bernoulli(x, 0.3).detach() * y
torch.empty_like(m).bernoulli_(x.detach().sigmoid())
torch.normal(x, y.abs()), torch.normal(r, 2.0)
torch.normal(1.0, r.abs()), torch.normal(1, 2, x.shape) * x
torch.multinomial(x.exp(), 1), torch.multinomial(e.exp(), 1, True); torch.multinomial(x.exp(), 3)
torch.multinomial(e.exp(), 5, True); torch.multinomial(a.exp().flatten(0, 1), 1).view(-1, 3)
torch.randint(5, x.shape), torch.randint(-3, 9, x.shape), torch.randint_like(x, 2, 7) * x
F.gumbel_softmax(x, 0.5), F.gumbel_softmax(a, hard=True)
z * torch.randn_like(z), F.alpha_dropout(x, 0.2, True)
x * torch.empty_like(x).log_normal_(0, 0.5) * torch.empty_like(x).geometric_(0.4).cauchy_()
"""


def expressions(text):
    return [part.strip() for part in text.replace("\n", ";").split(";") if part.strip()]
