//! How the shop calls the bank, the warehouse and the mailer.

use std::time::Duration;

use reqwest::{RequestBuilder, Response, Result, StatusCode};
use serde::{Deserialize, Serialize};

/// A refusal that is final is a value, so that its step records it.
#[derive(Serialize, Deserialize)]
pub enum Payment {
    Charged,
    Declined,
}

#[derive(Clone)]
pub struct Partners {
    http: reqwest::Client,
    url: String,
}

impl Partners {
    pub fn new(url: String) -> Self {
        Self { http: reqwest::Client::new(), url }
    }

    pub async fn charge(&self, order: &str, amount: u32, key: &str) -> Result<Payment> {
        let response = self.keyed("charge", order, amount.to_string(), key).await?;
        match response.status() {
            StatusCode::PAYMENT_REQUIRED => Ok(Payment::Declined),
            _ => response.error_for_status().map(|_| Payment::Charged),
        }
    }

    pub async fn refund(&self, order: &str, amount: u32, key: &str) -> Result<()> {
        self.keyed("refund", order, amount.to_string(), key).await?.error_for_status().map(drop)
    }

    /// Asks until the warehouse says yes or no. After a timeout or a 5xx the parcel may have left,
    /// and an error from here leads to a refund.
    pub async fn ship(&self, order: &str, item: &str, key: &str) -> Result<()> {
        loop {
            match self.keyed("ship", order, item.to_owned(), key).await {
                Ok(answer) if !answer.status().is_server_error() => {
                    return answer.error_for_status().map(drop);
                }
                _ => tokio::time::sleep(Duration::from_millis(500)).await,
            }
        }
    }

    /// The mailer takes no key.
    pub async fn mail(&self, order: &str, text: String) -> Result<()> {
        self.request("mail", order, text).send().await?.error_for_status().map(drop)
    }

    async fn keyed(&self, call: &str, order: &str, body: String, key: &str) -> Result<Response> {
        self.request(call, order, body).header("idempotency-key", key).send().await
    }

    fn request(&self, call: &str, order: &str, body: String) -> RequestBuilder {
        self.http.post(format!("{}/{call}/{order}", self.url)).body(body)
    }
}
