//! `terrace.v1` over gRPC, with standard health and reflection.

use futures_util::stream::{self, BoxStream, StreamExt};
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::error::Error;
use crate::front::Front;
use crate::request_log::{self, RequestLog};
use crate::v1::admin_server::{self, Admin, AdminServer};
use crate::v1::inference_server::{self, Inference, InferenceServer};
use crate::{limits, status, v1};

/// The empty name is the server as a whole.
const HEALTH_NAMES: [&str; 3] = ["", inference_server::SERVICE_NAME, admin_server::SERVICE_NAME];

/// Also starts the task that keeps the health service up to date, until the server stops.
pub async fn routes(front: Front) -> axum::Router {
    let (mut reporter, health) = tonic_health::server::health_reporter();
    report(&reporter, false).await;
    let access = front.access.clone();
    let key =
        move |request: Request<()>| Ok(access.check_key(request.metadata().as_ref()).map(|()| request)?);
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    // The transport has held the message to `Bounds::body_bytes` by then.
    let inference =
        InferenceServer::new(front.clone()).max_decoding_message_size(limits::BODY_BYTES_WITH_PICTURES);
    let built = "the descriptors are compiled in";
    let v1 = reflection().build_v1().expect(built).max_decoding_message_size(limits::HEAD_BYTES);
    let v1alpha = reflection().build_v1alpha().expect(built).max_decoding_message_size(limits::HEAD_BYTES);
    let routes = Routes::new(health)
        .add_service(InterceptedService::new(inference, key.clone()))
        .add_service(InterceptedService::new(AdminServer::new(front.clone()), key.clone()))
        .add_service(InterceptedService::new(v1, key.clone()))
        .add_service(InterceptedService::new(v1alpha, key));
    tokio::spawn(async move {
        tokio::select! {
            () = follow_health(front.clone(), &reporter) => front.stopped().await,
            () = front.clone().stopped() => {}
        }
        report(&reporter, false).await;
        // This ends the Watch streams, which would hold the shutdown up.
        for name in HEALTH_NAMES {
            reporter.clear_service_status(name).await;
        }
    });
    routes.prepare().into_axum_router().layer(axum::middleware::from_fn(request_log::record))
}

async fn follow_health(mut front: Front, reporter: &HealthReporter) {
    let Some(service) = front.attached().await else { return };
    let mut health = service.engine().health();
    for serving in [true, false].into_iter().cycle() {
        if health.wait_for(|health| health.is_serving() == serving).await.is_err() {
            return report(reporter, false).await;
        }
        report(reporter, serving).await;
    }
}

async fn report(reporter: &HealthReporter, serving: bool) {
    for name in HEALTH_NAMES {
        reporter
            .set_service_status(
                name,
                if serving { ServingStatus::Serving } else { ServingStatus::NotServing },
            )
            .await;
    }
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Inference for Front {
    type GenerateStream = BoxStream<'static, Result<v1::GenerateResponse, Status>>;

    async fn generate(&self, request: Request<v1::GenerateRequest>) -> Reply<Self::GenerateStream> {
        let log = request.extensions().get::<RequestLog>().cloned();
        let start = async { self.service()?.generate_logged(request.into_inner(), log.clone()).await };
        let generation = start.await.inspect_err(|error| log.iter().for_each(|log| log.fail(error)))?;
        let responses = stream::unfold(generation, async |mut generation| {
            let response = match tokio::time::timeout(limits::KEEP_ALIVE, generation.next()).await {
                Ok(response) => response?.map_err(Status::from),
                Err(_silence) => Ok(v1::GenerateResponse::default()),
            };
            Some((response, generation))
        });
        Ok(Response::new(responses.boxed()))
    }

    async fn tokenize(&self, request: Request<v1::TokenizeRequest>) -> Reply<v1::TokenizeResponse> {
        Ok(Response::new(self.service()?.tokenize(request.into_inner()).await?))
    }

    async fn detokenize(&self, request: Request<v1::DetokenizeRequest>) -> Reply<v1::DetokenizeResponse> {
        let text = self.service()?.detokenize(request.into_inner().ids).await?;
        Ok(Response::new(v1::DetokenizeResponse { text }))
    }

    async fn apply_template(
        &self,
        request: Request<v1::ApplyTemplateRequest>,
    ) -> Reply<v1::ApplyTemplateResponse> {
        let prompt = self.service()?.apply_template(request.into_inner().chat.unwrap_or_default()).await?;
        Ok(Response::new(v1::ApplyTemplateResponse { prompt }))
    }

    async fn get_stored_response(
        &self,
        request: Request<v1::StoredResponseRequest>,
    ) -> Reply<v1::StoredResponse> {
        Ok(Response::new(self.service()?.stored_response(&request.get_ref().id)?))
    }

    async fn delete_stored_response(
        &self,
        request: Request<v1::StoredResponseRequest>,
    ) -> Reply<v1::DeleteStoredResponseResponse> {
        self.service()?.delete_stored_response(&request.get_ref().id)?;
        Ok(Response::new(v1::DeleteStoredResponseResponse {}))
    }

    async fn model(&self, _: Request<v1::ModelRequest>) -> Reply<v1::ModelResponse> {
        Ok(Response::new(self.service()?.model()))
    }
}

#[tonic::async_trait]
impl Admin for Front {
    async fn status(&self, request: Request<v1::StatusRequest>) -> Reply<v1::StatusResponse> {
        self.access.check_admin(request.remote_addr())?;
        let status = status::to_message(&Front::status(self).await)
            .map_err(|error| Error::Internal(error.to_string()))?;
        Ok(Response::new(status))
    }

    async fn expert_map(&self, request: Request<v1::ExpertMapRequest>) -> Reply<v1::ExpertMapResponse> {
        self.access.check_admin(request.remote_addr())?;
        Ok(Response::new(v1::ExpertMapResponse { layers: Front::expert_map(self).await.layers }))
    }

    async fn restart_worker(
        &self,
        request: Request<v1::RestartWorkerRequest>,
    ) -> Reply<v1::RestartWorkerResponse> {
        self.access.check_admin(request.remote_addr())?;
        self.service()?.engine().restart_worker(&request.get_ref().name).await.map_err(Error::from)?;
        Ok(Response::new(v1::RestartWorkerResponse {}))
    }
}
