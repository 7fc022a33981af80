//go:build linux

package server

import (
	"cmp"
	"context"
	"io/fs"
	"net/http"
	"regexp"
	"strconv"
	"time"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// The caps on what a reply holds.
const (
	maxEntries    = 100_000
	maxMatches    = 10_000
	usualMatches  = 1000
	maxContext    = 100
	maxPattern    = 8 << 10
	maxLinesBytes = 16 << 20
)

type pathQuery struct {
	Path string `json:"path"`
}

func download(c *call, box *nsbox.Sandbox, in pathQuery) (written, error) {
	file, err := box.Open(in.Path)
	if err != nil {
		return written{}, err
	}
	defer file.Close()
	if info, err := file.Stat(); err == nil && info.IsDir() {
		return written{}, invalid("%.200q is a directory; see files/list", in.Path)
	}
	c.asDownload()
	served := &contentWriter{call: c}
	http.ServeContent(served, c.request, "", time.Time{}, file)
	return written{}, served.failure
}

// A contentWriter turns the plain-text errors of ServeContent into ours.
type contentWriter struct {
	*call
	failure error
}

func (w *contentWriter) WriteHeader(status int) {
	switch {
	case status == http.StatusRequestedRangeNotSatisfiable:
		w.failure = badRange("the Range is malformed, or lies beyond the file's end")
	case status >= http.StatusBadRequest:
		w.failure = invalid("%s", http.StatusText(status))
	default:
		w.call.WriteHeader(status)
	}
}

func (w *contentWriter) Write(p []byte) (int, error) {
	if w.failure != nil {
		return len(p), nil
	}
	return w.call.Write(p)
}

type uploadQuery struct {
	Path   string `json:"path"`
	Append bool   `json:"append,omitempty"`
	Mode   string `json:"mode,omitempty" jsonschema:"permission bits in octal, such as 755"`
}

func upload(c *call, box *nsbox.Sandbox, in uploadQuery) (nsbox.Entry, error) {
	options := nsbox.PutOptions{Append: in.Append}
	if in.Mode != "" {
		mode, err := strconv.ParseUint(in.Mode, 8, 9)
		if err != nil {
			return nsbox.Entry{}, invalid("mode: give permission bits in octal, such as 755")
		}
		options.Mode = new(fs.FileMode(mode))
	}
	if err := box.Put(in.Path, c.body, options); err != nil {
		return nsbox.Entry{}, err
	}
	return box.Describe(in.Path)
}

type deleteQuery struct {
	Path      string `json:"path"`
	Recursive bool   `json:"recursive,omitempty" jsonschema:"also a directory with all that it holds"`
}

func deleteFile(_ *call, box *nsbox.Sandbox, in deleteQuery) (none, error) {
	return none{}, box.Delete(in.Path, in.Recursive)
}

func statFile(_ *call, box *nsbox.Sandbox, in pathQuery) (nsbox.Entry, error) {
	return box.Describe(in.Path)
}

type listQuery struct {
	Path  string `json:"path,omitempty"`
	Depth int    `json:"depth,omitempty" jsonschema:"levels to list: 1 by default, and -1 for all"`
	Glob  string `json:"glob,omitempty" jsonschema:"only the names that match, such as *.py"`
}

func listFiles(c *call, box *nsbox.Sandbox, in listQuery) (nsbox.Listing, error) {
	ctx, cancel := c.server.searchContext(c.ctx, box)
	defer cancel()
	found, err := box.List(ctx, cmp.Or(in.Path, "."), nsbox.ListOptions{Depth: in.Depth, Glob: in.Glob, Hidden: true, Max: maxEntries})
	found.Entries = orEmpty(found.Entries)
	return found, err
}

// searchContext bounds a walk, whose length is the workload's choice.
func (s *Server) searchContext(ctx context.Context, box *nsbox.Sandbox) (context.Context, context.CancelFunc) {
	limit := s.timeoutIn(box)
	if limit == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeoutCause(ctx, limit, invalid("the search ran past its limit of %s; give a narrower path", limit))
}

type linesQuery struct {
	Path   string `json:"path"`
	Offset int    `json:"offset,omitempty" jsonschema:"lines to skip"`
	Limit  int    `json:"limit,omitempty" jsonschema:"lines to read; by default all"`
}

type lines struct {
	Text      string `json:"text"`
	More      bool   `json:"more" jsonschema:"the file goes on"`
	Truncated bool   `json:"truncated" jsonschema:"the cap on size cut the reply"`
}

func readLines(_ *call, box *nsbox.Sandbox, in linesQuery) (lines, error) {
	if in.Offset < 0 || in.Limit < 0 {
		return lines{}, invalid("offset and limit must not be negative")
	}
	read, err := box.ReadLines(in.Path, nsbox.LineRange{First: in.Offset + 1, Count: in.Limit, MaxBytes: maxLinesBytes})
	return lines{read.Text, read.More, read.More && (read.Cut || in.Limit == 0 || read.Count < in.Limit)}, err
}

func makeDirectory(_ *call, box *nsbox.Sandbox, in pathQuery) (none, error) {
	if in.Path == "" {
		return none{}, errNoPath
	}
	return none{}, box.MkdirAll(in.Path, 0o777)
}

var errNoPath = invalid(`give a "path"`)

type editRequest struct {
	Path       string  `json:"path"`
	Old        string  `json:"old"`
	New        *string `json:"new"`
	ReplaceAll bool    `json:"replaceAll,omitempty"`
}

type editReply struct {
	Replacements int `json:"replacements"`
}

func editFile(_ *call, box *nsbox.Sandbox, in editRequest) (editReply, error) {
	if in.Path == "" || in.Old == "" || in.New == nil {
		return editReply{}, invalid(`give a "path", the "old" text, and the "new", which may be empty`)
	}
	count, err := box.Edit(in.Path, in.Old, *in.New, in.ReplaceAll)
	return editReply{count}, err
}

type searchRequest struct {
	Pattern    string `json:"pattern" jsonschema:"an RE2 expression"`
	Path       string `json:"path,omitempty"`
	Glob       string `json:"glob,omitempty" jsonschema:"only the files whose names match, such as *.py"`
	IgnoreCase bool   `json:"ignoreCase,omitempty"`
	Hidden     bool   `json:"hidden,omitempty" jsonschema:"also the names that start with a dot"`
	Before     int    `json:"before,omitempty" jsonschema:"lines of context"`
	After      int    `json:"after,omitempty" jsonschema:"lines of context"`
	Limit      int    `json:"limit,omitempty"`
}

type findings struct {
	Matches   []match `json:"matches"`
	Truncated bool    `json:"truncated"`
}

type match struct {
	Path   string   `json:"path"`
	Line   int      `json:"line"`
	Text   string   `json:"text"`
	Before []string `json:"before"`
	After  []string `json:"after"`
}

func searchFiles(c *call, box *nsbox.Sandbox, in searchRequest) (findings, error) {
	switch {
	case in.Pattern == "" || len(in.Pattern) > maxPattern:
		return findings{}, invalid(`give a "pattern" of at most %d bytes`, maxPattern)
	case min(in.Before, in.After, in.Limit) < 0 || max(in.Before, in.After) > maxContext || in.Limit > maxMatches:
		return findings{}, invalid("before and after go from 0 to %d, and limit to %d", maxContext, maxMatches)
	case in.IgnoreCase:
		in.Pattern = "(?i)" + in.Pattern
	}
	pattern, err := regexp.Compile(in.Pattern)
	if err != nil {
		return findings{}, invalid("pattern: %.300v", err)
	}
	ctx, cancel := c.server.searchContext(c.ctx, box)
	defer cancel()
	found, err := box.Search(ctx, cmp.Or(in.Path, "."), nsbox.SearchOptions{
		Pattern: pattern, Glob: in.Glob, Hidden: in.Hidden, Before: in.Before, After: in.After, Max: cmp.Or(in.Limit, usualMatches),
	})
	reply := findings{make([]match, len(found.Matches)), found.Truncated}
	for i, m := range found.Matches {
		reply.Matches[i] = match{m.Path, m.Line, m.Text, orEmpty(m.Before), orEmpty(m.After)}
	}
	return reply, err
}
