/** Completes `torchwise.toml` and `[tool.torchwise]` from the settings' schema. VS Code itself does not read TOML. */

import * as path from "node:path";
import * as vscode from "vscode";
import settingsSchema from "../torchwise.schema.json";

interface Schema {
  $ref?: string;
  type?: string;
  description?: string;
  enum?: string[];
  items?: Schema;
  properties?: Record<string, Schema>;
  propertyNames?: Schema;
  additionalProperties?: Schema | boolean;
  definitions?: Record<string, Schema>;
}

/** What is being typed: a key of the table at `keys`, or the value there. */
interface Place {
  keys: string[];
  isValue: boolean;
  isQuoted: boolean;
}

const ROOT: Schema = settingsSchema;
const TOKEN = /#.*|"""[^]*?(?:"""|$(?![^]))|'''[^]*?(?:'''|$(?![^]))|"(?:[^"\\\n]|\\.)*"?|'[^'\n]*'?|[\w-]+|[\n=,.[\]{}]/g;

export function completeSettingsFiles(): vscode.Disposable {
  const files = { pattern: "**/{pyproject,torchwise}.toml" };
  return vscode.languages.registerCompletionItemProvider(files, { provideCompletionItems }, '"', "'");
}

function provideCompletionItems(document: vscode.TextDocument, position: vscode.Position): vscode.CompletionItem[] {
  const word = document.getWordRangeAtPosition(position, /[\w-]+/) ?? new vscode.Range(position, position);
  const place = placeAfter(document.getText().slice(0, document.offsetAt(word.start)));
  const isInTable = place?.keys[0] === "tool" && place.keys[1] === "torchwise";
  if (!place || (!isInTable && path.basename(document.fileName) === "pyproject.toml")) {
    return [];
  }
  const schema = place.keys.slice(isInTable ? 2 : 0).reduce<Schema | undefined>(member, ROOT);
  const items = schema ? (place.isValue ? values(schema, place.isQuoted) : keys(schema)) : [];
  return items.map((item) => Object.assign(item, { range: word }));
}

/** The text is half typed, which no TOML parser accepts. Undefined in a comment or a table's header. */
function placeAfter(text: string): Place | undefined {
  const open: { keys: string[]; isArray: boolean }[] = [];
  let [table, keys, isValue, isHeader, last] = [[] as string[], [] as string[], false, false, ""];
  for (const [token] of text.matchAll(TOKEN)) {
    const inner = open.at(-1);
    last = token;
    if (token === "\n" && !inner) {
      table = isHeader ? keys : table;
      [keys, isValue, isHeader] = [[...table], false, false];
    } else if (token === "[" && !isValue) {
      [keys, isHeader] = [[], true];
    } else if (token === "[" || token === "{") {
      open.push({ keys: [...keys], isArray: token === "[" });
      isValue = token === "[";
    } else if (inner && (token === "," || token === "]" || token === "}")) {
      [keys, isValue] = [[...inner.keys], inner.isArray || token !== ","];
      open.length -= token === "," ? 0 : 1;
    } else if (token === "=") {
      isValue = true;
    } else if (!isValue && /^[\w"'-]/.test(token)) {
      keys.push(token.replace(/^["']|["']$/g, ""));
    }
  }
  const isQuoted = last === '"' || last === "'";
  const isInKey = isQuoted && !isValue;
  return isHeader || last.startsWith("#") ? undefined : { keys: isInKey ? keys.slice(0, -1) : keys, isValue, isQuoted };
}

function member(table: Schema | undefined, key: string): Schema | undefined {
  const others = table?.additionalProperties;
  return table?.properties?.[key] ?? (typeof others === "object" ? others : undefined);
}

function keys(table: Schema): vscode.CompletionItem[] {
  return [...Object.keys(table.properties ?? {}), ...choices(table.propertyNames)].map((key) => {
    const item = new vscode.CompletionItem(key, vscode.CompletionItemKind.Property);
    return Object.assign(item, { documentation: table.properties?.[key]?.description });
  });
}

function values(schema: Schema, isQuoted: boolean): vscode.CompletionItem[] {
  const isFlag = schema.type === "boolean";
  return (isFlag ? ["true", "false"] : choices(schema.items ?? schema)).map((value) => {
    const item = new vscode.CompletionItem(value, vscode.CompletionItemKind.Value);
    return Object.assign(item, { insertText: isQuoted || isFlag ? value : `"${value}"` });
  });
}

function choices(schema: Schema | undefined): string[] {
  const target = schema?.$ref ? ROOT.definitions?.[path.posix.basename(schema.$ref)] : schema;
  return target?.enum ?? [];
}
