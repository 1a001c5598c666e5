// What was dropped on the page, as [name, File] pairs. A folder's files get the ids that `msa add` would give them.

// What is taken from a folder. Source code and images are sent only when they are chosen one by one.
const KINDS = /\.(txt|text|md|markdown|mdx|rst|html?|xhtml|pdf|doc[xm]|odt|rtf|epub|pptx|odp|xls[xm]?|ods|eml|mbox|jsonl?|ndjson|[ct]sv|parquet|gz)$/i;

export async function droppedFiles(items) {
  // They can be read only until the first await.
  const dropped = [...items].filter((item) => item.kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const listed = dropped.map(([entry, file]) => (entry?.isDirectory ? filesIn(entry) : [[file.name, file]]));
  const all = (await Promise.all(listed)).flat().sort(([a], [b]) => a.localeCompare(b));
  const files = all.filter(([name]) => !name.includes("/") || KINDS.test(name));
  return { files, skipped: all.length - files.length };
}

async function filesIn(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((done, fail) => entry.file(done, fail))]];
  const reader = entry.createReader();
  const found = [];
  for (let children; (children = await new Promise((done, fail) => reader.readEntries(done, fail))).length; ) {
    const visible = children.filter((child) => !child.name.startsWith(".") && !child.name.startsWith("~$"));
    found.push(...(await Promise.all(visible.map(filesIn))).flat());
  }
  return found;
}
