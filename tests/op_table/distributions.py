"""What the distributions compute from their parameters. Their samples are tested with the other random ops."""

from op_table import Op


def normal(T, loc, scale, value):
    p, q = T.distributions.Normal(loc, scale), T.distributions.Normal(value, 1.5)
    scores = p.log_prob(value), p.cdf(value), p.icdf(value), p.entropy(), p.perplexity()
    return *scores, p.mean, p.stddev, p.variance, T.distributions.kl_divergence(p, q)


def bernoulli(T, probs, logits, mask):
    p, q = T.distributions.Bernoulli(probs), T.distributions.Bernoulli(logits=logits.expand_as(probs))
    scores = [(x.log_prob(mask.to(probs.dtype)), x.entropy(), x.logits, x.mean, x.variance) for x in (p, q)]
    return *scores, T.distributions.kl_divergence(p, q)


def categorical(T, probs, logits, choices):
    p, q = T.distributions.Categorical(probs), T.distributions.Categorical(logits=logits)
    return *[(x.log_prob(choices), x.entropy(), x.mode) for x in (p, q)], T.distributions.kl_divergence(p, q)


def family(name, call, third):
    return Op(
        f"distributions.{name}",
        lambda make, n: (make(n, 3), make(3), third(make, n)),
        call=call,
        domain=(0.1, 0.9),
        order=1,
    )


OPS = [
    family("Normal", normal, lambda make, n: make(n, 1)),
    family("Bernoulli", bernoulli, lambda make, n: make.mask(n, 3)),
    family("Categorical", categorical, lambda make, n: make.index(3, n)),
]
