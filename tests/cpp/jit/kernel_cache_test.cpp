#include "gpu/jit/kernel_cache.hpp"

#include <gmock/gmock.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <functional>

#include "core/error.hpp"
#include "gpu/driver/shared_library.hpp"
#include "gpu/jit/files.hpp"
#include "support/cache_fixture.hpp"
#include "support/sample_kernel.hpp"

namespace onchip::test {
namespace {

using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::SizeIs;
using ::testing::StartsWith;
using ::testing::ThrowsMessage;

constexpr const char* kElfMagic = "\177ELF";
constexpr uid_t kNobody = 65534;

cuda::Cubin get(const cuda::KernelSource& source) { return cuda::KernelCache(kHopper).get({&source, 1}).front(); }

FILE* start_probe(const std::string& arguments = "") {
  return popen(("'" ONCHIP_CACHE_PROBE "' " + arguments).c_str(), "r");
}

std::string output_of(FILE* probe) {
  std::string output;
  for (int c = std::fgetc(probe); c != EOF; c = std::fgetc(probe)) output += static_cast<char>(c);
  pclose(probe);
  return output;
}

class KernelCache : public WithEmptyCache {
 protected:
  [[nodiscard]] std::string only_entry() const { return cache_ + "/" + cuda::list_files(cache_).at(0); }

  // In a process of its own, because this one has found NVRTC.
  [[nodiscard]] std::string probe_without_nvrtc() const {
    const ScopedVariable nvrtc("ONCHIP_NVRTC", scratch_.c_str());
    return output_of(start_probe());
  }
};

TEST_F(KernelCache, CompilesOnceAndThenReads) {
  const cuda::Cubin first = get(sample_kernel());
  const cuda::Cubin second = get(sample_kernel());
  EXPECT_THAT(first.bytes, StartsWith(kElfMagic));
  EXPECT_FALSE(first.from_cache);
  EXPECT_TRUE(second.from_cache);
  EXPECT_EQ(second.bytes, first.bytes);
}

TEST_F(KernelCache, KeepsTheOrderOfHitsAndMisses) {
  get(sample_kernel(2));
  const cuda::KernelSource sources[] = {sample_kernel(1), sample_kernel(2), sample_kernel(3)};
  const std::vector<cuda::Cubin> cubins = cuda::KernelCache(kHopper).get(sources);
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(cubins[i].from_cache, i == 1);
    EXPECT_EQ(cubins[i].bytes, cuda::Compiler(kHopper).compile(sources[i]).cubin);
  }
}

TEST_F(KernelCache, ReplacesDamagedEntries) {
  const std::string cubin = get(sample_kernel()).bytes;
  const std::string path = only_entry();
  const std::string intact = cuda::read_file(path).value();
  std::string flipped = intact;
  flipped[flipped.size() / 2] ^= 1;
  for (const std::string& damaged : {std::string(), intact.substr(0, 10), cubin, flipped, intact + "x"}) {
    ASSERT_FALSE(cuda::replace_file(path, damaged));
    const cuda::Cubin again = get(sample_kernel());
    EXPECT_FALSE(again.from_cache);
    EXPECT_EQ(again.bytes, cubin);
    EXPECT_EQ(cuda::read_file(path), intact);
  }
}

TEST_F(KernelCache, RunsUncachedWhenUnwritableButPrecompilingFails) {
  // Permissions would not stop root; a file in place of a folder stops everyone.
  ASSERT_FALSE(cuda::replace_file(scratch_ + "/not", "a folder"));
  const cuda::KernelSource sources[] = {sample_kernel()};
  EXPECT_THAT(get(sources[0]).bytes, StartsWith(kElfMagic));
  EXPECT_THAT([&] { cuda::fill_cache(sources, kHopper); },
              ThrowsMessage<Failure>(AllOf(HasSubstr(cache_), HasSubstr("ONCHIP_CACHE_DIR"))));
}

TEST_F(KernelCache, IsFilledByEightProcessesAtOnce) {
  FILE* probes[8];
  for (FILE*& probe : probes) probe = start_probe();
  for (FILE* probe : probes) EXPECT_THAT(output_of(probe), StartsWith("NVRTC: "));
  EXPECT_THAT(cuda::list_files(cache_), SizeIs(1));
  EXPECT_TRUE(get(sample_kernel()).from_cache);
}

TEST_F(KernelCache, EntryOfAnotherNvrtcMissesButServesAMachineWithNone) {
  get(sample_kernel());
  const std::string path = only_entry();
  const std::string name = std::filesystem::path(path).filename();
  const std::string version = "-nvrtc" + cuda::version_text(info().nvrtc_version) + ".cubin";
  ASSERT_THAT(name, EndsWith(version));
  std::filesystem::remove(path);
  for (const std::string other : {"12.1", "12.10", "12.2"}) {
    const std::string other_name = name.substr(0, name.size() - version.size()) + "-nvrtc" + other + ".cubin";
    const std::string cubin = "made by " + other;
    ASSERT_FALSE(cuda::replace_file(cache_ + "/" + other_name, cubin + cuda::Hash().add(other_name).add(cubin).hex()));
  }
  EXPECT_EQ(probe_without_nvrtc(), "NVRTC: not loaded; made by 12.10");
  EXPECT_FALSE(get(sample_kernel()).from_cache);
}

TEST_F(KernelCache, FoldersAreWritableByTheirOwnerAloneUnderAnyUmask) {
  using std::filesystem::perms;
  const auto mode_of = [](const std::string& path) { return std::filesystem::status(path).permissions(); };
  const mode_t old_umask = umask(0);
  get(sample_kernel());
  EXPECT_EQ(mode_of(cache_), perms{0700});
  EXPECT_EQ(mode_of(scratch_ + "/not"), perms{0700});
  std::filesystem::remove_all(scratch_ + "/not");
  cuda::fill_cache(std::array{sample_kernel()}, kHopper);
  EXPECT_EQ(mode_of(cache_), perms{0755});
  EXPECT_EQ(mode_of(scratch_ + "/not"), perms{0755});
  EXPECT_EQ(mode_of(only_entry()), perms{0644});
  umask(old_umask);
}

TEST_F(KernelCache, ReplacesEntriesThatOthersCanHaveWritten) {
  get(sample_kernel());
  const std::string path = only_entry();
  const std::string elsewhere = scratch_ + "/elsewhere";
  std::vector<std::function<bool()>> changes = {
      [&] { return chmod(path.c_str(), 0664) == 0; }, [&] { return chmod(path.c_str(), 0646) == 0; },
      [&] { return rename(path.c_str(), elsewhere.c_str()) == 0 && symlink(elsewhere.c_str(), path.c_str()) == 0; },
      [&] { return unlink(path.c_str()) == 0 && mkfifo(path.c_str(), 0644) == 0; }};
  if (geteuid() == 0) changes.emplace_back([&] { return chown(path.c_str(), kNobody, kNobody) == 0; });
  ASSERT_EQ(chmod(cache_.c_str(), 0777), 0);
  for (const auto& change : changes) {
    ASSERT_TRUE(change());
    EXPECT_THAT(probe_without_nvrtc(), AllOf(StartsWith("status 4"), HasSubstr("that nobody else can write")));
    EXPECT_FALSE(get(sample_kernel()).from_cache);
    EXPECT_TRUE(get(sample_kernel()).from_cache);
  }
}

TEST_F(KernelCache, FilledByRootServesAnotherUser) {
  if (geteuid() != 0) GTEST_SKIP() << "needs root";
  const mode_t old_umask = umask(022);
  cuda::fill_cache(std::array{sample_kernel()}, kHopper);
  umask(old_umask);
  ASSERT_EQ(chmod(scratch_.c_str(), 0755), 0);
  ASSERT_EQ(seteuid(kNobody), 0);
  EXPECT_NO_THROW(EXPECT_TRUE(get(sample_kernel()).from_cache));
  ASSERT_EQ(seteuid(0), 0);
}

TEST_F(KernelCache, MissWithoutNvrtcSaysWhatToInstall) {
  EXPECT_THAT(probe_without_nvrtc(),
              AllOf(StartsWith("status 4"), HasSubstr(scratch_), HasSubstr("pip install nvidia-cuda-nvrtc")));
}

TEST_F(KernelCache, AddedDirectoryComesBeforeTheLoaderPath) {
  const onchip_info machine = info();
  const std::filesystem::path folder = std::filesystem::path(machine.nvrtc_path).parent_path();
  std::filesystem::create_directory_symlink(folder, scratch_ + "/pip");
  const ScopedVariable nvrtc("ONCHIP_NVRTC", nullptr);
  EXPECT_THAT(output_of(start_probe("/no/such/folder '" + scratch_ + "/pip'")), HasSubstr(scratch_ + "/pip/libnvrtc"));
}

TEST_F(KernelCache, ChangedKernelFileOrOptionMisses) {
  const std::string copy = scratch_ + "/kernels";
  for (const cuda::KernelFile& file : cuda::embedded_kernel_files()) {
    ASSERT_FALSE(cuda::replace_file(copy + "/" + file.path, file.text));
  }
  get(sample_kernel());
  const ScopedVariable directory("ONCHIP_KERNEL_DIR", copy.c_str());
  EXPECT_TRUE(get(sample_kernel()).from_cache);

  const std::string header = copy + "/common/portable.h";
  ASSERT_FALSE(cuda::replace_file(header, cuda::read_file(header).value() + "// changed\n"));
  EXPECT_FALSE(get(sample_kernel()).from_cache);

  const ScopedVariable debug("ONCHIP_DEBUG_KERNELS", "1");
  EXPECT_FALSE(get(sample_kernel()).from_cache);
}

TEST_F(KernelCache, CompilerReportsResourcesEveryTime) {
  for (int run = 0; run < 2; ++run)
    EXPECT_THAT(cuda::Compiler(kHopper).compile(sample_kernel()).report, HasSubstr("spill stores"));
}

TEST_F(KernelCache, CompileErrorCarriesTheLog) {
  const cuda::KernelSource sources[] = {sample_kernel(), {"broken", "int x = undeclared_name;", 0}};
  EXPECT_THAT([&] { cuda::fill_cache(sources, kHopper); }, ThrowsMessage<Failure>(HasSubstr("undeclared_name")));
}

TEST(CacheDirectory, FollowsTheEnvironmentInOrder) {
  const ScopedVariable no_choice("ONCHIP_CACHE_DIR", nullptr);
  const ScopedVariable no_caches("XDG_CACHE_HOME", "");
  const ScopedVariable no_home("HOME", nullptr);
  EXPECT_EQ(cuda::cache_directory(), "");
  const ScopedVariable home("HOME", "/home/user");
  EXPECT_EQ(cuda::cache_directory(), "/home/user/.cache/onchip");
  const ScopedVariable caches("XDG_CACHE_HOME", "/caches");
  EXPECT_EQ(cuda::cache_directory(), "/caches/onchip");
  const ScopedVariable choice("ONCHIP_CACHE_DIR", "/chosen");
  EXPECT_EQ(cuda::cache_directory(), "/chosen");
}

TEST(EmbeddedKernels, AreTheFilesOfTheSourceTree) {
  std::vector<std::string> paths;
  for (const cuda::KernelFile& file : cuda::embedded_kernel_files()) {
    paths.push_back(file.path);
    EXPECT_EQ(cuda::read_file(ONCHIP_KERNEL_SOURCES "/" + file.path), file.text) << file.path;
  }
  EXPECT_EQ(paths, cuda::list_files(ONCHIP_KERNEL_SOURCES));
}

}  // namespace
}  // namespace onchip::test
