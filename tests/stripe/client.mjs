// Charges through the official Node client, and prints what each call gave.

import Stripe from "stripe";

const [host, port] = process.argv[2].split(":");
const { charges } = new Stripe("sk_test_local", { host, port, protocol: "http", maxNetworkRetries: 4 });

for (const amount of [100, 200, 300]) {
  const charge = await charges.create({ amount, currency: "eur" });
  console.log(charge.id, String(charge.amount), charge.lastResponse.headers["idempotent-replayed"]);
}

await charges.create({ amount: 400, currency: "eur" }, { idempotencyKey: "reused" });
try {
  await charges.create({ amount: 500, currency: "eur" }, { idempotencyKey: "reused" });
} catch (error) {
  if (!(error instanceof Stripe.errors.StripeIdempotencyError)) throw error;
  console.log("idempotency error", String(error.statusCode));
}
