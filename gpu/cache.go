package gpu

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"syscall"
	"time"
)

// cache is a folder of compiled kernels. It only saves time, so get and put swallow every failure. Entries appear by
// rename and nothing is locked: racing processes at worst compile the same kernel twice, and a killed one leaves at
// most a temporary file, which ages out like an entry.
type cache struct {
	dir        string
	limitBytes int64
}

const defaultCacheMB = 256

// cacheFile matches entries and their temporary files. Nothing else in the folder is counted or removed.
var cacheFile = regexp.MustCompile(`^[0-9a-f]{64}\.cubin\.zst(\.\w+\.tmp)?$`)

func (k cacheKey) fileName() string { return fmt.Sprintf("%x.cubin.zst", k[:]) }

func configuredCache() cache {
	c := cache{dir: getenv("AITER_GO_CACHE_DIR"), limitBytes: defaultCacheMB << 20}
	if megabytes, err := strconv.ParseUint(getenv("AITER_GO_CACHE_MB"), 10, 40); err == nil {
		c.limitBytes = int64(megabytes) << 20
	}
	switch xdg, home := getenv("XDG_CACHE_HOME"), getenv("HOME"); {
	case c.dir != "":
	case filepath.IsAbs(xdg):
		c.dir = filepath.Join(xdg, "aiter_go")
	case home != "":
		c.dir = filepath.Join(home, ".cache", "aiter_go")
	}
	return c
}

// open returns the folder if it is private: whoever can write to it can run code on our GPU. The check is made on the
// open folder, so the path cannot be swapped afterwards.
func (c cache) open() (*os.Root, error) {
	if c.limitBytes == 0 {
		return nil, errors.New("AITER_GO_CACHE_MB is 0")
	}
	if c.dir == "" {
		return nil, errors.New("neither AITER_GO_CACHE_DIR nor HOME is set")
	}
	if err := os.MkdirAll(c.dir, 0o700); err != nil {
		return nil, err
	}
	root, err := os.OpenRoot(c.dir)
	if err != nil {
		return nil, err
	}
	if info, err := root.Stat("."); err != nil || !private(info) {
		root.Close()
		return nil, errors.New("the folder belongs to another user, or others can write to it")
	}
	return root, nil
}

func private(info fs.FileInfo) bool {
	return int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid() && info.Mode().Perm()&0o022 == 0
}

// get returns the cubin, or nil.
func (c cache) get(key cacheKey) []byte {
	root, err := c.open()
	if err != nil {
		return nil
	}
	defer root.Close()
	file, err := root.OpenFile(key.fileName(), os.O_RDONLY|syscall.O_NONBLOCK, 0) // opening a pipe must not wait
	if err != nil {
		return nil
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() || !private(info) {
		return nil
	}
	_ = root.Chtimes(key.fileName(), time.Time{}, time.Now()) // eviction goes by last use
	return decodeEntry(key, file)
}

func (c cache) put(key cacheKey, cubin []byte) {
	root, err := c.open()
	if err != nil {
		return
	}
	defer root.Close()
	entry, err := encodeEntry(key, cubin)
	if err != nil {
		return
	}
	temporary := key.fileName() + "." + rand.Text() + ".tmp"
	if root.WriteFile(temporary, entry, 0o600) != nil || root.Rename(temporary, key.fileName()) != nil {
		_ = root.Remove(temporary)
	}
	c.evict(root)
}

// evict removes the files used longest ago until the rest fit the limit.
func (c cache) evict(root *os.Root) {
	files, total := listCache(root)
	slices.SortFunc(files, func(a, b fs.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })
	for _, file := range files {
		if total <= c.limitBytes {
			return
		}
		_ = root.Remove(file.Name()) // another process may have been faster
		total -= file.Size()
	}
}

func listCache(root *os.Root) (files []fs.FileInfo, totalBytes int64) {
	entries, _ := fs.ReadDir(root.FS(), ".")
	for _, entry := range entries {
		if !cacheFile.MatchString(entry.Name()) {
			continue
		}
		if info, err := root.Lstat(entry.Name()); err == nil {
			files = append(files, info)
			totalBytes += info.Size()
		}
	}
	return files, totalBytes
}

// CacheStatus describes the cache of compiled kernels.
type CacheStatus struct {
	Dir               string
	Entries           int
	Bytes, LimitBytes int64
	Problem           error // why the cache is not used, or nil
}

// Cache reports on the cache that Load uses.
func Cache() CacheStatus {
	c := configuredCache()
	status := CacheStatus{Dir: c.dir, LimitBytes: c.limitBytes}
	root, err := c.open()
	if err != nil {
		status.Problem = err
		return status
	}
	defer root.Close()
	files, total := listCache(root)
	status.Entries, status.Bytes = len(files), total
	return status
}
