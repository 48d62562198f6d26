package gpu

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/DataDog/zstd"
)

// A cache entry is one zstd frame of a checksum followed by the cubin. The checksum also covers the key, so a whole
// entry under the wrong name counts as damaged.

// maxEntryBytes bounds what a damaged file can make us read or unpack. Cubins are far smaller.
const maxEntryBytes = 32 << 20

// cacheKey is the hash of everything that decides a cubin.
type cacheKey [sha256.Size]byte

func keyOf(src Source, arch, compiler string) cacheKey {
	fields := []string{compiler, arch, src.Name, src.Text}
	for _, name := range slices.Sorted(maps.Keys(src.Headers)) {
		fields = append(fields, name, src.Headers[name])
	}
	hash := sha256.New()
	fmt.Fprintf(hash, "%d headers;", len(src.Headers))
	for _, field := range append(fields, src.Options...) {
		fmt.Fprintf(hash, "%d:%s", len(field), field)
	}
	return cacheKey(hash.Sum(nil))
}

func (k cacheKey) checksum(cubin []byte) []byte {
	sum := sha256.Sum256(slices.Concat(k[:], cubin))
	return sum[:]
}

func encodeEntry(key cacheKey, cubin []byte) ([]byte, error) {
	return zstd.Compress(nil, slices.Concat(key.checksum(cubin), cubin))
}

// decodeEntry returns the cubin, or nil if the entry is damaged.
func decodeEntry(key cacheKey, entry io.Reader) []byte {
	frame := zstd.NewReader(io.LimitReader(entry, maxEntryBytes))
	defer frame.Close()
	content, err := io.ReadAll(io.LimitReader(frame, maxEntryBytes))
	if err != nil || len(content) <= sha256.Size {
		return nil
	}
	checksum, cubin := content[:sha256.Size], content[sha256.Size:]
	if !bytes.Equal(checksum, key.checksum(cubin)) {
		return nil
	}
	return cubin
}
