"""A node behind a port, with the same calls as one in this process."""

from msa_core.proto import node
from msa_core.rpc.channel import Channel


class RemoteNode:
    """It has the calls of every role. The node answers those of its own."""

    def __init__(self, channel: Channel) -> None:
        self.info = channel.unary(node.InfoRequest, node.InfoResponse)
        self.evict = channel.unary(node.EvictRequest, node.EvictResponse)
        self.profile = channel.server_streaming(node.ProfileRequest, node.ProfileResponse)

        self.pull = channel.bidirectional(node.PullRequest, node.PullResponse)
        self.read = channel.unparsed(node.ReadRequest, node.ReadResponse)
        self.write = channel.unary(node.WriteRequest, node.WriteResponse)

        self.position = channel.unary(node.PositionRequest, node.PositionResponse)
        self.append = channel.client_streaming(node.AppendRequest, node.AppendResponse)
        self.copy = channel.unary(node.CopyRequest, node.CopyResponse)
        self.export = channel.server_streaming(node.ExportRequest, node.ExportResponse)
        self.compact = channel.unary(node.CompactRequest, node.CompactResponse)
        self.score = channel.client_streaming(node.ScoreRequest, node.ScoreResponse)
        self.count = channel.unary(node.CountRequest, node.CountResponse)
        self.match = channel.unary(node.MatchRequest, node.MatchResponse)
        self.fetch = channel.server_streaming(node.FetchRequest, node.FetchResponse)
        self.drop = channel.unary(node.DropRequest, node.DropResponse)

        self.encode = channel.client_streaming(node.EncodeRequest, node.EncodeResponse)
        self.route = channel.unary(node.RouteRequest, node.RouteResponse)
        self.warm = channel.unary(node.WarmRequest, node.WarmResponse)
        self.prefill = channel.bidirectional(node.PrefillRequest, node.PrefillResponse)
        self.retrieve = channel.unary(node.RetrieveRequest, node.RetrieveResponse)
        self.rerank = channel.unary(node.RerankRequest, node.RerankResponse)
        self.embed = channel.unary(node.EmbedRequest, node.EmbedResponse)

        self.generate = channel.bidirectional(node.GenerateRequest, node.GenerateResponse)
        self.feed = channel.server_streaming(node.FeedRequest, node.FeedResponse)
