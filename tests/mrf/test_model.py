import numpy as np
import pytest
from scipy import stats

from isostain.errors import InputError
from isostain.mrf import Gaussian, Model, Potts, Proportions, VonMises


def test_log_likelihoods_match_scipy():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(5, 6, 2)).astype(np.float32)
    means, covariances = [[0, 1], [2, -1]], [[[1, 0.5], [0.5, 2]], np.eye(2)]
    expected = [
        stats.multivariate_normal(*pair).logpdf(values) for pair in zip(means, covariances, strict=True)
    ]
    assert Gaussian(means, covariances).log_likelihood(values) == pytest.approx(np.array(expected), abs=1e-4)
    expected = [stats.vonmises(kappa, mean).logpdf(values[..., 0]) for mean, kappa in [(1, 2), (5, 900)]]
    actual = VonMises([1, 5], [2, 900]).log_likelihood(values[..., 0])
    assert actual == pytest.approx(np.array(expected), abs=1e-3)


def test_fit_recovers_gaussian_parameters_and_beta(sample_potts):
    rng = np.random.default_rng(0)
    labels, means = sample_potts(3, 4, 0.8), np.array([[0, 0], [2, 0], [0, 2]])
    values = means[labels] + rng.normal(0, 0.8, (*labels.shape, 2))
    initial = Gaussian([[-1, -1], [3, 1], [1, 3]], [np.eye(2)] * 3)

    spatial = Model(initial, Potts(0.2)).fit(values, iterations=20)
    plain = Model(initial, Proportions()).fit(values, iterations=20)

    assert spatial.beta == pytest.approx(0.8, abs=0.08)
    assert spatial.emission.means == pytest.approx(means, abs=0.08)
    assert spatial.emission.covariances == pytest.approx(np.array([0.64 * np.eye(2)] * 3), abs=0.08)
    accuracies = [(model.predict(values).argmax(axis=0) == labels).mean() for model in (spatial, plain)]
    assert accuracies[0] > accuracies[1] + 0.02


def test_fit_recovers_von_mises_parameters_with_wraparound(sample_potts):
    labels = sample_potts(2, 4, 0.6)
    angles = np.random.default_rng(0).vonmises(np.array([6.2, 1.2])[labels], np.array([12, 5])[labels])
    model = Model(VonMises([5.5, 2], [3, 3])).fit(angles, iterations=15)
    assert model.emission.means == pytest.approx([6.2, 1.2], abs=0.04)
    assert model.emission.concentrations == pytest.approx([12, 5], rel=0.1)
    assert model.beta == pytest.approx(0.6, abs=0.06)


def test_plain_em_likelihood_is_nondecreasing():
    rng = np.random.default_rng(0)
    values = rng.normal(3 * (rng.random((60, 60)) < 0.2), 1).astype(np.float32)
    model, history = Model(Gaussian([-1, 1], [1, 1]), Proportions()), []
    for _ in range(200):
        model = model.fit(values, iterations=1)
        density = np.tensordot(model.prior.weights, np.exp(model.emission.log_likelihood(values)), 1)
        history.append(np.log(density).mean())
    assert np.diff(history).min() > -1e-6
    assert model.prior.weights == pytest.approx([0.8, 0.2], abs=0.04)


def test_result_depends_on_seed_and_not_on_thread_count():
    values = np.random.default_rng(0).normal(size=(230, 231))
    initial = Model(Gaussian([-1, 1], [1, 1]))

    def fit_and_predict(seed, workers):
        options = {"seed": seed, "workers": workers}
        return initial.fit(values, iterations=2, **options).predict(values, **options)

    assert np.array_equal(fit_and_predict(5, 1), fit_and_predict(5, 3))
    assert not np.array_equal(fit_and_predict(5, 1), fit_and_predict(6, 1))


def test_masked_sites_do_not_affect_fit():
    values = np.random.default_rng(0).normal(size=(20, 20))
    mask = np.indices(values.shape)[0] < 12
    initial = Model(Gaussian([-1, 1], [1, 1]))
    clean, with_nan = (initial.fit(image, mask=mask) for image in (values, np.where(mask, values, np.nan)))
    assert np.array_equal(clean.emission.means, with_nan.emission.means)
    assert not clean.predict(values, mask=mask)[:, ~mask].any()
    with pytest.raises(InputError, match="mask="):
        initial.fit(np.where(mask, values, np.nan))


@pytest.mark.parametrize("emission", [Gaussian([0, 90], [1, 1]), VonMises([0, 3], [50, 50])])
def test_constant_image_is_assigned_to_one_class(emission):
    values = np.zeros((8, 8))
    assert Model(emission).fit(values).predict(values)[0] == pytest.approx(1)
