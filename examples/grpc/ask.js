// Stores a document and asks about it, with gRPC alone: npm install && node ask.js [HOST:PORT]

const path = require("node:path");
const grpc = require("@grpc/grpc-js");
const protoLoader = require("@grpc/proto-loader");

const proto = path.join(__dirname, "../../proto/msa/v1/api.proto");
const api = grpc.loadPackageDefinition(protoLoader.loadSync(proto)).msa.v1;

const address = process.argv[2] ?? "127.0.0.1:50051";
const credentials = grpc.credentials.createInsecure();
const metadata = new grpc.Metadata();
if (process.env.MSA_API_KEY) metadata.set("authorization", `Bearer ${process.env.MSA_API_KEY}`);

// PutDocuments takes a stream of messages, and returns once questions can find the documents.
function put(bank, documents) {
  return new Promise((resolve, reject) => {
    const service = new api.DocumentService(address, credentials);
    const call = service.putDocuments(metadata, (error, outcome) => (error ? reject(error) : resolve(outcome)));
    call.end({ bank, documents });
  });
}

// Ask streams events. The last one is the whole answer.
async function ask(bank, question) {
  const service = new api.InferenceService(address, credentials);
  for await (const event of service.ask({ bank, question }, metadata)) {
    if (event.text) process.stdout.write(event.text);
    if (event.answer) console.log("\nSources:", (event.answer.citations ?? []).map(({ id }) => id).join(", "));
  }
}

put("bridges", [{ id: "tarn", text: "Orla Venn built the Tarn bridge." }])
  .then(() => ask("bridges", "Who built the Tarn bridge?"))
  .catch((error) => {
    console.error(error.message);
    process.exitCode = 1;
  });
