package nsbox

import (
	"io"
	"io/fs"
	"os"
)

// A File is an open file in a sandbox. Reads and writes go straight to the
// kernel. It has those methods of [os.File] that cannot lead to the host's files
// through its name, or change it with the caller's privileges.
type File struct{ file *os.File }

// Name returns the name that the file was opened by.
func (f *File) Name() string { return f.file.Name() }

func (f *File) Read(p []byte) (int, error)  { return f.file.Read(p) }
func (f *File) Write(p []byte) (int, error) { return f.file.Write(p) }

// ReadAt implements [io.ReaderAt].
func (f *File) ReadAt(p []byte, offset int64) (int, error) { return f.file.ReadAt(p, offset) }

// WriteAt implements [io.WriterAt].
func (f *File) WriteAt(p []byte, offset int64) (int, error) { return f.file.WriteAt(p, offset) }

// Seek implements [io.Seeker].
func (f *File) Seek(offset int64, whence int) (int64, error) { return f.file.Seek(offset, whence) }

// ReadFrom copies in the kernel where it can.
func (f *File) ReadFrom(r io.Reader) (int64, error) { return f.file.ReadFrom(r) }

// WriteTo copies in the kernel where it can.
func (f *File) WriteTo(w io.Writer) (int64, error) { return f.file.WriteTo(w) }

// Truncate changes the file's size.
func (f *File) Truncate(size int64) error { return f.file.Truncate(size) }

// Stat describes the file.
func (f *File) Stat() (fs.FileInfo, error) { return f.file.Stat() }

// Close closes the file.
func (f *File) Close() error { return f.file.Close() }

// ReadDir implements [fs.ReadDirFile].
func (f *File) ReadDir(n int) ([]fs.DirEntry, error) {
	// Readdir looks entries up by descriptor. ReadDir's would later use the name, on the host.
	infos, err := f.file.Readdir(n)
	entries := make([]fs.DirEntry, len(infos))
	for i, info := range infos {
		entries[i] = fs.FileInfoToDirEntry(info)
	}
	return entries, err
}
