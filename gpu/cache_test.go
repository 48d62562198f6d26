package gpu

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/DataDog/zstd"
)

func newCache(t *testing.T) cache { return cache{filepath.Join(t.TempDir(), "made", "here"), 1 << 20} }

func (c cache) path(key cacheKey) string { return filepath.Join(c.dir, key.fileName()) }

// noise does not compress, so its entry's size is known.
func noise(size int) []byte {
	data := make([]byte, size)
	rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func TestKeyCoversEverything(t *testing.T) {
	headers := func(name, text string) map[string]string { return map[string]string{name: text} }
	keys := []cacheKey{keyOf(Source{}, "sm_90a", "13.0"), keyOf(Source{}, "sm_80", "12.8")}
	for _, src := range []Source{
		{}, {Name: "ab"}, {Text: "ab"}, {Name: "a", Text: "b"},
		{Options: []string{"ab"}}, {Options: []string{"a", "b"}}, {Options: []string{"b", "a"}},
		{Headers: headers("a", "b")}, {Headers: headers("a", "c")}, {Headers: headers("c", "b")},
	} {
		keys = append(keys, keyOf(src, "sm_80", "13.0"))
	}
	seen := map[cacheKey]int{}
	for i, key := range keys {
		if j, twice := seen[key]; twice {
			t.Errorf("cases %d and %d share a key", j, i)
		}
		seen[key] = i
	}
	many := Source{Headers: map[string]string{"a": "1", "b": "2", "c": "3", "d": "4"}}
	first := keyOf(many, "", "")
	for range 20 {
		if keyOf(many, "", "") != first {
			t.Fatal("the key depends on a map's order")
		}
	}
}

func TestRoundTripIsPrivateAndCompressed(t *testing.T) {
	c, cubin := newCache(t), bytes.Repeat([]byte("cubin"), 100_000)
	if c.get(cacheKey{1}) != nil {
		t.Error("an empty cache had an entry")
	}
	c.put(cacheKey{1}, cubin)
	if !bytes.Equal(c.get(cacheKey{1}), cubin) || c.get(cacheKey{2}) != nil {
		t.Error("the cache does not hold exactly what was put")
	}
	dir, file := must(os.Stat(c.dir))(t), must(os.Stat(c.path(cacheKey{1})))(t)
	if dir.Mode().Perm() != 0o700 || file.Mode().Perm() != 0o600 || file.Size() > 1000 {
		t.Errorf("folder %v, entry %v of %d bytes", dir.Mode(), file.Mode(), file.Size())
	}
}

func TestDamageIsNoticed(t *testing.T) {
	key, cubin := cacheKey{1}, noise(300)
	entry := must(encodeEntry(key, cubin))(t)
	for i := range entry {
		if decodeEntry(key, bytes.NewReader(entry[:i])) != nil {
			t.Errorf("an entry cut to %d bytes was read", i)
		}
		for bit := range 8 {
			damaged := bytes.Clone(entry)
			damaged[i] ^= 1 << bit
			if got := decodeEntry(key, bytes.NewReader(damaged)); got != nil && !bytes.Equal(got, cubin) {
				t.Errorf("flipping bit %d of byte %d gave another cubin", bit, i)
			}
		}
	}
	if decodeEntry(cacheKey{2}, bytes.NewReader(entry)) != nil {
		t.Error("an entry was read under another key")
	}
	if decodeEntry(key, bytes.NewReader(must(encodeEntry(key, make([]byte, maxEntryBytes)))(t))) != nil {
		t.Error("an entry past the size limit was read")
	}
}

func FuzzDecodeEntry(f *testing.F) {
	key, cubin := cacheKey{1}, append(noise(100), make([]byte, 1000)...)
	entry := must(encodeEntry(key, cubin))(f)
	for _, seed := range [][]byte{nil, entry, entry[:len(entry)/2], bytes.Repeat(entry, 2), must(zstd.Compress(nil, nil))(f)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if got := decodeEntry(key, bytes.NewReader(data)); got != nil && !bytes.Equal(got, cubin) {
			t.Errorf("read a cubin of %d bytes that was never stored", len(got))
		}
	})
}

func TestOddFilesAreMissesAndGetReplaced(t *testing.T) {
	for name, spoil := range map[string]func(path string) error{
		"empty":    func(path string) error { return os.Truncate(path, 0) },
		"huge":     func(path string) error { os.Truncate(path, 20); return os.Truncate(path, 1<<32) },
		"writable": func(path string) error { return os.Chmod(path, 0o666) },
		"pipe":     func(path string) error { os.Remove(path); return syscall.Mkfifo(path, 0o600) },
		"link":     func(path string) error { os.Remove(path); return os.Symlink("../elsewhere", path) },
	} {
		t.Run(name, func(t *testing.T) {
			c, key := newCache(t), cacheKey{1}
			c.put(key, noise(100))
			check(t, spoil(c.path(key)))
			if c.get(key) != nil {
				t.Error("the file was read")
			}
			c.put(key, noise(100))
			if !bytes.Equal(c.get(key), noise(100)) {
				t.Error("the file was not replaced")
			}
		})
	}
}

func TestSharedFolderIsNotUsed(t *testing.T) {
	shares := map[string]func(dir string) error{
		"group":    func(dir string) error { return os.Chmod(dir, 0o770) },
		"everyone": func(dir string) error { return os.Chmod(dir, 0o707|os.ModeSticky) },
	}
	if os.Geteuid() == 0 {
		shares["owner"] = func(dir string) error { return os.Chown(dir, 12345, -1) }
	}
	for name, share := range shares {
		t.Run(name, func(t *testing.T) {
			c := newCache(t)
			c.put(cacheKey{1}, noise(100))
			check(t, share(c.dir))
			c.put(cacheKey{2}, noise(100))
			if c.get(cacheKey{1}) != nil || len(must(os.ReadDir(c.dir))(t)) != 1 {
				t.Error("the folder was read or written")
			}
			t.Setenv("AITER_GO_CACHE_DIR", c.dir)
			wantError(t, Cache().Problem, "others can write")
		})
	}
}

func TestFullDiskLeavesNothingBehind(t *testing.T) {
	c := newCache(t)
	c.put(cacheKey{1}, noise(100))
	// A limit on file sizes fails a write half-way, as a full disk does. It also covers the file where `go test` logs
	// what a test opens, so it must be larger than that gets.
	var limit syscall.Rlimit
	check(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &limit))
	check(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 4 << 20, Max: limit.Max}))
	c.limitBytes = 100 << 20
	c.put(cacheKey{2}, noise(5<<20))
	check(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &limit))
	if files := must(os.ReadDir(c.dir))(t); len(files) != 1 || c.get(cacheKey{1}) == nil {
		t.Errorf("the folder holds %v", files)
	}
}

func TestReadOnlyFolderIsStillRead(t *testing.T) {
	c := newCache(t)
	c.put(cacheKey{1}, noise(100))
	check(t, os.Chmod(c.dir, 0o500))
	defer os.Chmod(c.dir, 0o700)
	c.put(cacheKey{2}, noise(100))
	if c.get(cacheKey{1}) == nil {
		t.Error("the entry was not read")
	}
}

func TestLeastRecentlyUsedIsEvicted(t *testing.T) {
	c, cubin := newCache(t), noise(300<<10) // three fit
	for i := range byte(3) {
		c.put(cacheKey{i}, cubin)
	}
	abandoned, foreign := c.path(cacheKey{9})+".KILLED.tmp", filepath.Join(c.dir, "notes.txt")
	check(t, os.WriteFile(abandoned, cubin, 0o600))
	check(t, os.WriteFile(foreign, noise(2<<20), 0o600))
	for i, path := range []string{foreign, abandoned, c.path(cacheKey{0}), c.path(cacheKey{1}), c.path(cacheKey{2})} {
		check(t, os.Chtimes(path, time.Time{}, time.Unix(int64(1000+i), 0)))
	}
	c.get(cacheKey{0})
	c.put(cacheKey{3}, cubin)
	for path, want := range map[string]bool{
		foreign: true, abandoned: false,
		c.path(cacheKey{0}): true, c.path(cacheKey{1}): false, c.path(cacheKey{2}): true, c.path(cacheKey{3}): true,
	} {
		if _, err := os.Stat(path); (err == nil) != want {
			t.Errorf("%s: kept is %v, want %v", filepath.Base(path), err == nil, want)
		}
	}
}

// The cache keeps no state in memory, so goroutines race just as processes do.
func TestReaderNeverSeesHalfAnEntry(t *testing.T) {
	c, cubin := newCache(t), noise(20<<10)
	var group sync.WaitGroup
	for range 8 {
		group.Go(func() {
			for range 20 {
				c.put(cacheKey{1}, cubin)
				if !bytes.Equal(c.get(cacheKey{1}), cubin) {
					t.Error("an entry that was being replaced could not be read")
				}
			}
		})
	}
	group.Wait()
	if files := must(os.ReadDir(c.dir))(t); len(files) != 1 {
		t.Errorf("the folder holds %v", files)
	}
}

func TestConfiguration(t *testing.T) {
	for _, c := range []struct {
		dir, xdg, home, megabytes string
		want                      cache
	}{
		{"/dir", "/xdg", "/home", "3", cache{"/dir", 3 << 20}},
		{"", "/xdg", "/home", "", cache{"/xdg/aiter_go", 256 << 20}},
		{"", "relative", "/home", "-1", cache{"/home/.cache/aiter_go", 256 << 20}},
		{"", "", "", "99999999999999999", cache{"", 256 << 20}},
		{"", "", "", "0", cache{"", 0}},
	} {
		t.Setenv("AITER_GO_CACHE_DIR", c.dir)
		t.Setenv("XDG_CACHE_HOME", c.xdg)
		t.Setenv("HOME", c.home)
		t.Setenv("AITER_GO_CACHE_MB", c.megabytes)
		if got := configuredCache(); got != c.want {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
	off := newCache(t)
	off.limitBytes = 0
	off.put(cacheKey{1}, noise(100))
	if _, err := os.Stat(off.dir); err == nil {
		t.Error("a cache that is turned off made its folder")
	}
}
