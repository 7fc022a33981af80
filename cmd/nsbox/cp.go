package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"path"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/nsbox/nsbox/internal/notation"
	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

var cpCommand = command{
	name:    "cp",
	usage:   "[flags] SRC DST",
	summary: "Copy a file or tree into or out of a sandbox",
	details: `One side is BOX:PATH, where PATH is absolute or relative to the workspace. As with
cp -r, a source goes into DST if that is a directory, and DIR/. stands for DIR's
content. In place of a host file, - is stdin or stdout. Begin a host path with ./
if it has a colon.

Examples:
  nsbox cp data.csv chat:
  nsbox cp chat:/tmp/results ./results
  nsbox cp chat:report.md -`,
	define: func(flags *pflag.FlagSet) func([]string) error {
		var options nsbox.CopyOptions
		quiet := flags.BoolP("quiet", "q", false, "show no progress")
		flags.Func("max-size", "fail if the files are over this `SIZE` together", func(text string) (err error) {
			options.MaxBytes, err = config.ParseSize(text)
			return err
		})
		return func(args []string) error {
			if len(args) != 2 {
				return errors.New("give a source and a destination; for example: nsbox cp data.csv BOX:data.csv")
			}
			options.Skipped = func(name string) { warn("left out %q, which is not a file, a directory or a link", name) }
			if !*quiet && term.IsTerminal(2) {
				meter := &copyMeter{shown: time.Now()}
				defer meter.clear()
				options.Progress = meter.show
			}
			// The error may hold a name that the workload chose.
			if err := copyFiles(args[0], args[1], options); err != nil {
				return errors.New(plainText(err.Error()))
			}
			return nil
		}
	},
}

// splitPlace returns an empty box for a host path.
func splitPlace(place string) (box, name string) {
	box, name, ok := strings.Cut(place, ":")
	if !ok || box == "" || strings.Contains(box, "/") {
		return "", place
	}
	if name == "" {
		name = "."
	}
	return box, name
}

func copyFiles(source, destination string, options nsbox.CopyOptions) error {
	fromBox, from := splitPlace(source)
	toBox, to := splitPlace(destination)
	if (fromBox == "") == (toBox == "") || from == "" || to == "" {
		return errors.New("one side must be BOX:PATH and the other a host path; begin a host path with ./ if it has a colon")
	}
	detached, err := nsbox.Fetch(fromBox + toBox)
	if err != nil {
		return err
	}
	box, err := detached.Connect(context.Background())
	if err != nil {
		return explainEnded(detached.ID(), err)
	}
	defer func() { _ = box.Close() }()
	if toBox != "" {
		if stream := inherited(from, 0); stream != nil {
			return errors.Join(copyFromStream(box, to, stream, options.MaxBytes), stream.Close())
		}
	} else if stream := inherited(to, 1); stream != nil {
		return errors.Join(copyToStream(box, from, stream, options.MaxBytes), stream.Close())
	}
	// So that an interrupted copy removes its half-written file.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if toBox != "" {
		return box.CopyIn(ctx, from, within(to, from, box.Stat), options)
	}
	return box.CopyOut(ctx, from, within(to, from, os.Lstat), options)
}

// within returns where source goes: into destination, if that is a directory.
func within(destination, source string, describe func(string) (fs.FileInfo, error)) string {
	info, err := describe(destination)
	if name := path.Base(source); err == nil && info.IsDir() && name != "." && name != ".." && name != "/" {
		return strings.TrimRight(destination, "/") + "/" + name
	}
	return destination
}

func copyFromStream(box *nsbox.Sandbox, name string, stream io.Reader, limit int64) error {
	file, err := box.Create(name)
	if errors.Is(err, syscall.EISDIR) {
		return fmt.Errorf("%s is a directory, and a stream has no name; give the new file's", name)
	}
	if err != nil {
		return err
	}
	return errors.Join(copyAtMost(file, stream, limit), file.Close())
}

func copyToStream(box *nsbox.Sandbox, name string, stream io.Writer, limit int64) error {
	file, err := box.Open(name)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	if info, err := file.Stat(); err == nil && info.IsDir() {
		return fmt.Errorf("%s is a directory, and only a file goes to a stream; copy it to a host path", name)
	}
	err = copyAtMost(stream, file, limit)
	if readerLeft(err) {
		return nil
	}
	return err
}

func copyAtMost(to io.Writer, from io.Reader, limit int64) error {
	if limit <= 0 {
		_, err := io.Copy(to, from)
		return err
	}
	if _, err := io.Copy(to, io.LimitReader(from, limit)); err != nil {
		return err
	}
	if n, _ := from.Read(make([]byte, 1)); n > 0 {
		return fmt.Errorf("there is more than the --max-size of %s", notation.Size(limit))
	}
	return nil
}

// A copyMeter keeps one line of progress on the terminal, once a copy takes a while.
type copyMeter struct {
	shown time.Time
	drawn bool
}

func (m *copyMeter) show(p nsbox.CopyProgress) {
	const interval = 100 * time.Millisecond
	if time.Since(m.shown) < interval {
		return
	}
	m.shown, m.drawn = time.Now(), true
	percent := min(100*float64(p.Bytes)/float64(max(p.TotalBytes, 1)), 100)
	fmt.Fprintf(os.Stderr, "%3.0f%%  %s of %s, %d of %d files\x1b[K\r", percent, notation.Size(p.Bytes), notation.Size(p.TotalBytes), p.Files, p.TotalFiles)
}

func (m *copyMeter) clear() {
	if m.drawn {
		fmt.Fprint(os.Stderr, "\x1b[K")
	}
}
