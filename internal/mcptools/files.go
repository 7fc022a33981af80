//go:build linux

package mcptools

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// The caps on what a model is shown at once.
const (
	maxEntries = 500
	maxMatches = 200
	maxImage   = 4 << 20
)

func (t *toolbox) addFileTools() {
	reads := &mcp.ToolAnnotations{ReadOnlyHint: true, OpenWorldHint: new(false)}
	writes := &mcp.ToolAnnotations{OpenWorldHint: new(false)}
	tool := func(name string, annotations *mcp.ToolAnnotations, description string) *mcp.Tool {
		return &mcp.Tool{Name: name, Annotations: annotations, Description: description + " A path is absolute, or relative to the working directory."}
	}
	add(t, tool("read_file", reads, "Read a text file in the sandbox exactly as it is, without line numbers, or show a PNG, JPEG, GIF or WebP image. "+
		"If the file goes on, a separate note gives the offset to continue from."), readFile)
	add(t, tool("write_file", writes, "Write text to a file in the sandbox, replacing ALL that it held unless append is set. "+
		"It creates the file and its directories. To change part of a file, use edit_file."), writeFile)
	add(t, tool("edit_file", writes, "Replace exact text in a file in the sandbox. It is no regular expression: old must match character for character, "+
		"with its indentation, and occur exactly once unless replaceAll is set. Otherwise nothing changes."), editFile)
	add(t, tool("list_files", reads, "List a directory in the sandbox, one path a line. A directory ends with /, and a file has its size in bytes."), t.listFiles)
	add(t, tool("search_files", reads, "Search the CONTENT of text files in the sandbox, through all subdirectories but hidden ones, and return path:line:text "+
		"for each matching line. To find files by name, use list_files with glob."), t.searchFiles)
	add(t, tool("delete_file", writes, "Delete a file or an empty directory in the sandbox, for good. With recursive, a directory with all that it holds."), deleteFile)
}

type readInput struct {
	Path   string `json:"path" jsonschema:"The file."`
	Offset int    `json:"offset,omitempty" jsonschema:"How many lines to skip. Default: 0, which starts at the first line."`
	Limit  int    `json:"limit,omitempty" jsonschema:"How many lines to read. Default: as many as fit in one reply."`
}

func readFile(_ context.Context, target Target, in readInput) (*mcp.CallToolResult, error) {
	if in.Offset < 0 || in.Limit < 0 {
		return nil, errors.New("offset and limit must not be negative")
	}
	if picture, err := readImage(target.Box, in.Path); picture != nil || err != nil {
		return picture, err
	}
	lines, err := target.Box.ReadLines(in.Path, nsbox.LineRange{First: in.Offset + 1, Count: in.Limit, MaxBytes: maxText})
	switch {
	case err != nil:
		return nil, err
	case strings.Contains(lines.Text, "\x00"):
		return nil, errors.New("the file is binary; examine it with the shell or python tool")
	case lines.Text == "" && !lines.More:
		return textResult(fmt.Sprintf("[There is nothing after line %d.]", in.Offset)), nil
	}
	result := textResult(lines.Text)
	if lines.More {
		note := fmt.Sprintf("[The file goes on. Continue with offset=%d.]", in.Offset+lines.Count)
		if lines.Cut {
			note = "[The last line is too long, and was cut.] " + note
		}
		result.Content = append(result.Content, &mcp.TextContent{Text: note})
	}
	return result, nil
}

// readImage returns nil for a file that is no image.
func readImage(box *nsbox.Sandbox, name string) (*mcp.CallToolResult, error) {
	file, err := box.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	head := make([]byte, 512)
	n, _ := file.ReadAt(head, 0)
	mediaType := http.DetectContentType(head[:n])
	if !slices.Contains([]string{"image/png", "image/jpeg", "image/gif", "image/webp"}, mediaType) {
		return nil, nil
	}
	data, err := io.ReadAll(io.LimitReader(file, maxImage+1))
	if len(data) > maxImage {
		return nil, errors.New("the image is above 4 MiB; make a smaller copy")
	}
	return &mcp.CallToolResult{Content: []mcp.Content{&mcp.ImageContent{MIMEType: mediaType, Data: data}}}, err
}

type writeInput struct {
	Path    string `json:"path" jsonschema:"The file."`
	Content string `json:"content" jsonschema:"The text, exactly as it is to be stored."`
	Append  bool   `json:"append,omitempty" jsonschema:"Add to the file's end instead of replacing it."`
}

func writeFile(_ context.Context, target Target, in writeInput) (*mcp.CallToolResult, error) {
	err := target.Box.Put(in.Path, strings.NewReader(in.Content), nsbox.PutOptions{Append: in.Append})
	return textResult(fmt.Sprintf("Wrote %d bytes to %s.", len(in.Content), in.Path)), err
}

type editInput struct {
	Path       string `json:"path" jsonschema:"The file."`
	Old        string `json:"old" jsonschema:"The exact text to replace. Include enough around it to make it unique."`
	New        string `json:"new" jsonschema:"The text to put in its place. Empty deletes it."`
	ReplaceAll bool   `json:"replaceAll,omitempty" jsonschema:"Replace every occurrence."`
}

func editFile(_ context.Context, target Target, in editInput) (*mcp.CallToolResult, error) {
	count, err := target.Box.Edit(in.Path, in.Old, in.New, in.ReplaceAll)
	return textResult(fmt.Sprintf("Replacements made in %s: %d.", in.Path, count)), err
}

type listInput struct {
	Path string `json:"path,omitempty" jsonschema:"The directory. Default: the working directory."`
	Glob string `json:"glob,omitempty" jsonschema:"Find the names that match, such as *.py, in all subdirectories but hidden ones. Default: list only the directory itself."`
}

func (t *toolbox) listFiles(ctx context.Context, target Target, in listInput) (*mcp.CallToolResult, error) {
	options := nsbox.ListOptions{Glob: in.Glob, Hidden: in.Glob == "" || in.Glob[0] == '.', Max: maxEntries}
	if in.Glob != "" {
		options.Depth = -1
	}
	ctx, cancel := t.bound(ctx, target.Box)
	defer cancel()
	listing, err := target.Box.List(ctx, cmp.Or(in.Path, "."), options)
	var text strings.Builder
	for _, entry := range listing.Entries {
		switch {
		case entry.Type == "dir":
			fmt.Fprintf(&text, "%s/\n", entry.Path)
		case entry.Target != "":
			fmt.Fprintf(&text, "%s -> %s\n", entry.Path, entry.Target)
		default:
			fmt.Fprintf(&text, "%s (%d)\n", entry.Path, entry.Size)
		}
	}
	return listResult(text.String(), listing.Truncated), err
}

// bound limits a walk, whose length is the workload's choice.
func (t *toolbox) bound(ctx context.Context, box *nsbox.Sandbox) (context.Context, context.CancelFunc) {
	limit, _ := t.limit(box, 0)
	if limit == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeoutCause(ctx, limit, errors.New("the search took too long; give a narrower path"))
}

func listResult(text string, truncated bool) *mcp.CallToolResult {
	if text = clip(text, maxText); truncated {
		text += "[There are more. Narrow the request.]"
	}
	return textResult(cmp.Or(text, "[Nothing was found.]"))
}

type searchInput struct {
	Pattern string `json:"pattern" jsonschema:"A regular expression in RE2 syntax, matched against each line. Start it with (?i) to ignore case."`
	Path    string `json:"path,omitempty" jsonschema:"A directory or one file. Default: the working directory."`
	Glob    string `json:"glob,omitempty" jsonschema:"Search only the files whose names match, such as *.py."`
}

func (t *toolbox) searchFiles(ctx context.Context, target Target, in searchInput) (*mcp.CallToolResult, error) {
	pattern, err := regexp.Compile(in.Pattern)
	if err != nil {
		return nil, err
	}
	ctx, cancel := t.bound(ctx, target.Box)
	defer cancel()
	found, err := target.Box.Search(ctx, cmp.Or(in.Path, "."), nsbox.SearchOptions{Pattern: pattern, Glob: in.Glob, Max: maxMatches})
	var text strings.Builder
	for _, match := range found.Matches {
		fmt.Fprintf(&text, "%s:%d:%.300s\n", match.Path, match.Line, match.Text)
	}
	return listResult(text.String(), found.Truncated), err
}

type deleteInput struct {
	Path      string `json:"path" jsonschema:"The file or directory. It is no pattern."`
	Recursive bool   `json:"recursive,omitempty" jsonschema:"Also delete a directory that is not empty."`
}

func deleteFile(_ context.Context, target Target, in deleteInput) (*mcp.CallToolResult, error) {
	return textResult("Deleted " + in.Path + "."), target.Box.Delete(in.Path, in.Recursive)
}
