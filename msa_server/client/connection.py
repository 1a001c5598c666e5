"""Reaches a gateway over gRPC."""

import contextlib
from collections.abc import AsyncIterator

from msa_core.proto import api
from msa_core.rpc.channel import Channel
from msa_core.rpc.tls import Tls
from msa_server.client.retries import Retries
from msa_server.services import Api

# A gateway that answers no ping for so long is gone. On a slow link, a ping waits behind an upload.
SILENCE_SECONDS = 20


@contextlib.asynccontextmanager
async def connect(address: str, key: str = "", tls: Tls | None = None, attempts: int = 3) -> AsyncIterator[Api]:
    channel = Channel(address, api.DESCRIPTOR.services_by_name.values(), tls, key, SILENCE_SECONDS, public=True)
    try:
        yield RemoteGateway(channel, Retries(attempts))
    finally:
        await channel.close()


class RemoteGateway:
    """A stream of requests can't be read again, so whether to repeat such a call is left to its caller."""

    def __init__(self, channel: Channel, retries: Retries) -> None:
        self.ask = retries.until_begun(channel.server_streaming(api.AskRequest, api.AskResponse))
        self.batch_ask = retries.until_begun(channel.server_streaming(api.BatchAskRequest, api.BatchAskResponse))
        self.search = retries.always(channel.unary(api.SearchRequest, api.SearchResponse))
        self.generate = retries.until_begun(channel.server_streaming(api.GenerateRequest, api.GenerateResponse))
        self.tokenize = retries.always(channel.unary(api.TokenizeRequest, api.TokenizeResponse))
        self.detokenize = retries.always(channel.unary(api.DetokenizeRequest, api.DetokenizeResponse))
        self.embed = retries.always(channel.unary(api.EmbedRequest, api.EmbedResponse))
        self.rerank = retries.always(channel.unary(api.RerankRequest, api.RerankResponse))

        self.put_documents = channel.client_streaming(api.PutDocumentsRequest, api.PutDocumentsResponse)
        self.get_document = retries.always(channel.unary(api.GetDocumentRequest, api.GetDocumentResponse))
        self.list_documents = retries.until_begun(
            channel.server_streaming(api.ListDocumentsRequest, api.ListDocumentsResponse)
        )
        self.delete_documents = retries.if_refused(
            channel.unary(api.DeleteDocumentsRequest, api.DeleteDocumentsResponse)
        )
        self.remember = retries.always(channel.unary(api.RememberRequest, api.RememberResponse))

        self.create_bank = retries.always(channel.unary(api.CreateBankRequest, api.CreateBankResponse))
        self.list_banks = retries.always(channel.unary(api.ListBanksRequest, api.ListBanksResponse))
        self.delete_bank = retries.if_refused(channel.unary(api.DeleteBankRequest, api.DeleteBankResponse))
        self.compact_bank = retries.always(channel.unary(api.CompactBankRequest, api.CompactBankResponse))
        self.reindex_bank = retries.if_refused(channel.unary(api.ReindexBankRequest, api.ReindexBankResponse))
        self.snapshot_bank = retries.until_begun(
            channel.server_streaming(api.SnapshotBankRequest, api.SnapshotBankResponse)
        )
        self.restore_bank = channel.client_streaming(api.RestoreBankRequest, api.RestoreBankResponse)

        self.status = retries.always(channel.unary(api.StatusRequest, api.StatusResponse))
        self.add_shard = retries.if_refused(channel.unary(api.AddShardRequest, api.AddShardResponse))
        self.drain_shard = retries.always(channel.unary(api.DrainShardRequest, api.DrainShardResponse))
        self.profile_node = channel.server_streaming(api.ProfileNodeRequest, api.ProfileNodeResponse)

        self.get_models = retries.always(channel.unary(api.GetModelsRequest, api.GetModelsResponse))
        self.add_model = retries.if_refused(channel.unary(api.AddModelRequest, api.AddModelResponse))
        self.shift_traffic = retries.always(channel.unary(api.ShiftTrafficRequest, api.ShiftTrafficResponse))
        self.retire_model = retries.if_refused(channel.unary(api.RetireModelRequest, api.RetireModelResponse))
        self.cancel_model = retries.if_refused(channel.unary(api.CancelModelRequest, api.CancelModelResponse))

        self.get_cache_stats = retries.always(channel.unary(api.GetCacheStatsRequest, api.GetCacheStatsResponse))
        self.reset_cache = retries.always(channel.unary(api.ResetCacheRequest, api.ResetCacheResponse))
        self.evict_session = retries.always(channel.unary(api.EvictSessionRequest, api.EvictSessionResponse))

        self.create_key = retries.if_refused(channel.unary(api.CreateKeyRequest, api.CreateKeyResponse))
        self.list_keys = retries.always(channel.unary(api.ListKeysRequest, api.ListKeysResponse))
        self.delete_key = retries.if_refused(channel.unary(api.DeleteKeyRequest, api.DeleteKeyResponse))
        self.update_key = retries.always(channel.unary(api.UpdateKeyRequest, api.UpdateKeyResponse))
        self.rotate_key = retries.if_refused(channel.unary(api.RotateKeyRequest, api.RotateKeyResponse))
        self.export_accounts = retries.until_begun(
            channel.server_streaming(api.ExportAccountsRequest, api.ExportAccountsResponse)
        )
        self.import_accounts = channel.client_streaming(api.ImportAccountsRequest, api.ImportAccountsResponse)
        self.list_usage = retries.until_begun(channel.server_streaming(api.ListUsageRequest, api.ListUsageResponse))
