"""BlackJAX on a banana, printed as JSON. It has its own process: JAX's threads break forks."""

import json

import blackjax
import jax
import jax.numpy as jnp
from blackjax.mcmc import integrators

jax.config.update("jax_enable_x64", True)


def log_density(z):
    return -0.5 * (z[0] ** 2 + 4 * (z[1] - 0.5 * z[0] ** 2) ** 2 + (z[2] / 3) ** 2)


start, velocity = jnp.array([0.5, -0.3, 1.0]), jnp.array([0.6, 0.0, -0.8])
step = integrators.isokinetic_velocity_verlet(log_density, jnp.array([1.0, 0.25, 9.0]))
state = integrators.IntegratorState(start, velocity, *jax.value_and_grad(log_density)(start))
path, kinetic = [], []
for _ in range(6):
    state, gained = step(state, 0.4)
    path.append(state.position.tolist())
    kinetic.append(float(gained))

sampler = blackjax.mclmc(log_density, L=5.0, step_size=0.3)
keys = jax.random.split(jax.random.key(0), 200_000)
_, draws = jax.lax.scan(
    lambda state, key: (after := sampler.step(key, state)[0], after.position),
    sampler.init(start, keys[0]),
    keys,
)
moments = {"mean": draws.mean(0).tolist(), "std": draws.std(0).tolist()}
print(json.dumps({"path": path, "kinetic": kinetic} | moments))
