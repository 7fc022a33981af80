package overlay

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"

	"github.com/rogpeppe/go-internal/diff"
	"golang.org/x/sys/unix"
)

// MaxPatchFile is the size of the largest file whose lines a patch shows.
const MaxPatchFile = 8 << 20

// Patch writes the changes in git's patch format, held ones too. A binary file,
// or one above MaxPatchFile, is only named.
func (w *Workspace) Patch(ctx context.Context, out io.Writer) error {
	return w.withLayers(func(upper, lower *dir) error {
		changes, err := w.diff(ctx, upper, lower)
		if err != nil {
			return err
		}
		before, after := newCursor(lower), newCursor(upper)
		defer before.close()
		defer after.close()
		patch := bufio.NewWriter(out)
		for _, change := range changes {
			if change.Type == Dir || change.Held != "" && change.Held != HoldGit {
				continue
			}
			var old, now side
			var errOld, errNow error
			if change.Kind != Added {
				old, errOld = readSide(before, change.Path)
			}
			if change.Kind != Deleted {
				now, errNow = readSide(after, change.Path)
			}
			if err := errors.Join(errOld, errNow, ctx.Err()); err != nil {
				return err
			}
			if old.mode != 0 && now.mode != 0 && typeOf(old.mode) != typeOf(now.mode) {
				writePatch(patch, change.Path, old, side{})
				old = side{}
			}
			writePatch(patch, change.Path, old, now)
			if err := patch.Flush(); err != nil {
				return err
			}
		}
		return nil
	})
}

// A side is a file before or after a change.
type side struct {
	mode   uint32 // as git has it; zero if there is no file
	text   []byte
	binary bool
}

func readSide(at *cursor, name string) (side, error) {
	parent, name, err := at.parent(name)
	if err != nil {
		return side{}, err
	}
	st, err := parent.lstat(name)
	switch {
	case err != nil:
		return side{}, err
	case st.fileType() == Symlink:
		target, err := parent.readlink(name)
		return side{mode: unix.S_IFLNK, text: []byte(target)}, err
	case st.fileType() != File:
		return side{}, nil
	}
	s := side{mode: unix.S_IFREG | 0o644, binary: true}
	if st.Mode&0o100 != 0 {
		s.mode |= 0o111
	}
	if st.Size > MaxPatchFile {
		return s, nil
	}
	file, _, err := parent.open(name)
	if errors.Is(err, fs.ErrPermission) {
		return s, nil
	} else if err != nil {
		return s, err
	}
	defer file.Close()
	s.text, err = io.ReadAll(io.LimitReader(file, MaxPatchFile))
	s.binary = bytes.IndexByte(s.text, 0) >= 0
	return s, err
}

func writePatch(out *bufio.Writer, name string, old, now side) {
	unread := old.binary && old.text == nil || now.binary && now.text == nil
	same := !unread && bytes.Equal(old.text, now.text)
	if same && old.mode == now.mode {
		return
	}
	a, b := gitQuote("a/"+name), gitQuote("b/"+name)
	fmt.Fprintf(out, "diff --git %s %s\n", a, b)
	switch {
	case old.mode == 0:
		a = "/dev/null"
		fmt.Fprintf(out, "new file mode %o\n", now.mode)
	case now.mode == 0:
		b = "/dev/null"
		fmt.Fprintf(out, "deleted file mode %o\n", old.mode)
	case old.mode != now.mode:
		fmt.Fprintf(out, "old mode %o\nnew mode %o\n", old.mode, now.mode)
	}
	switch {
	case same:
	case old.binary || now.binary:
		// Without the two names, git takes a lone header for part of the next file's.
		fmt.Fprintf(out, "--- %[1]s\n+++ %[2]s\nBinary files %[1]s and %[2]s differ\n", a, b)
	default:
		_, hunks, _ := bytes.Cut(diff.Diff(a, old.text, b, now.text), []byte("\n"))
		_, _ = out.Write(hunks) // Flush reports it.
	}
}

// gitQuote writes a name as git reads it, with nothing but printable ASCII.
func gitQuote(name string) string {
	var quoted strings.Builder
	for _, c := range []byte(name) {
		switch {
		case c == '"' || c == '\\':
			quoted.Write([]byte{'\\', c})
		case c < ' ' || c > '~':
			fmt.Fprintf(&quoted, `\%03o`, c)
		default:
			quoted.WriteByte(c)
		}
	}
	if quoted.Len() == len(name) && !strings.Contains(name, " ") {
		return name
	}
	return `"` + quoted.String() + `"`
}
