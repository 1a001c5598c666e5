// A filter as it is typed: tests such as `team=ops, year>=2020`, or JSON.

const OPERATORS = { "!=": "$ne", ">=": "$gte", "<=": "$lte", "==": "$eq", "=": "$eq", ">": "$gt", "<": "$lt" };
const TEST = /^([^=!<>]+)(!=|>=|<=|==|=|>|<)(.+)$/;
const HOW = "A filter is such as team=ops, or year>=2020, with commas between.";

export function parseFilter(text) {
  if (text.trim().startsWith("{")) return orElse(() => JSON.parse(text), () => fail("That filter isn't JSON."));
  const tests = text.match(/(?:"[^"]*"|[^,])+/g)?.filter((test) => test.trim()) ?? [];
  return tests.length ? { $and: tests.map(parseTest) } : {};
}

function parseTest(test) {
  const [, name, operator, value] = test.match(TEST) ?? fail(HOW);
  return { [name.trim()]: { [OPERATORS[operator]]: typed(value.trim()) } };
}

// As on the command line, 2024 is a number, while 007 and "2024" are text.
function typed(text) {
  const value = orElse(() => JSON.parse(text), () => text);
  return typeof value === "object" ? text : value;
}

function orElse(attempt, otherwise) {
  try {
    return attempt();
  } catch {
    return otherwise();
  }
}

function fail(message) {
  throw new Error(message);
}
