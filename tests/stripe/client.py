"""Charges through the official Python client, and prints what each call gave."""

import sys

import stripe

client = stripe.StripeClient(
    "sk_test_local", base_addresses={"api": f"http://{sys.argv[1]}"}, max_network_retries=4
)
charges = client.v1.charges

for amount in (100, 200, 300):
    charge = charges.create({"amount": amount, "currency": "eur"})
    print(charge.id, charge.amount, charge.last_response.headers.get("Idempotent-Replayed"))

charges.create({"amount": 400, "currency": "eur"}, {"idempotency_key": "reused"})
try:
    charges.create({"amount": 500, "currency": "eur"}, {"idempotency_key": "reused"})
except stripe.IdempotencyError as error:
    print("idempotency error", error.http_status)
